/* MPI: a job of one rank sends to itself. */
#include <mpi.h>

#include "host.h"

static void start(void) {
    MUST(MPI_Init(NULL, NULL));
}

static void copy(void *into, void *from, size_t len) {
    MUST(MPI_Sendrecv(from, (int)len, MPI_BYTE, 0, 0, into, (int)len, MPI_BYTE, 0, 0,
                      MPI_COMM_WORLD, MPI_STATUS_IGNORE));
}

static void stop(void) {
    MUST(MPI_Finalize());
}

const struct host host = {start, copy, stop};
