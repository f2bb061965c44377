/* vmm-runtime: an OCI runtime with runc's command line. docs/containers.md describes it. */
#pragma once

int runtime_main(char **argv);
