#pragma once

#include "cli/options.h"

extern const struct syntax image_syntax;

/* `vmm image`. */
int image_main(int argc, char **argv);

/* `vmm image build`, and the executable under the name vmm-image. */
int image_build_main(int argc, char **argv);
