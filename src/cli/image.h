#pragma once

/* `vmm image`. */
int image_main(char **argv);

/* `vmm image build`, and the executable under the name vmm-image. */
int image_build_main(char **argv);
