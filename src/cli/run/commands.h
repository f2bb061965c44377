/* The subcommands that run commands in a guest. argv[0] is the subcommand's name. Each returns the exit status, and
 * sets up signals and the terminal by itself. */
#pragma once

int run_main(int argc, char **argv);
int template_main(int argc, char **argv);
int exec_main(int argc, char **argv);
int ps_main(int argc, char **argv);
int stop_main(int argc, char **argv);
