target_link_options(test_uring_restriction PRIVATE LINKER:--wrap=io_uring_queue_init)
