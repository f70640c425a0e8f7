/* preload/intercept/wrap_loader.h: follows the code that the process loads, and takes the process
 * off its rings before code runs that can bypass the library. */
#pragma once

/* Call it from the constructor, after the settings are read. Exits if the process must be captured
 * but connects by inline system calls. */
void loader_start_monitoring(void);

/* Call it before the process creates an io_uring, whose operations cannot be intercepted. */
void loader_prepare_io_uring(void);
