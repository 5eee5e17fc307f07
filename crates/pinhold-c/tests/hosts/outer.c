/* A library with no code. It needs the C library, and the library that needs the host. */
