/* The subcommands that use sandboxes. argv[0] is the subcommand's name. Each returns the exit status, and sets up
 * signals and the terminal by itself. */
#pragma once

/* commands.c: those that talk to a guest */
int run_main(char **argv);
int template_main(char **argv);
int fork_main(char **argv);
int exec_main(char **argv);
int cp_main(char **argv);

/* ps.c, stop.c and follow.c: those that need only a named VM's record and process */
int ps_main(char **argv);
int stop_main(char **argv);
int logs_main(char **argv);
int wait_main(char **argv);
