/* Self-checking MPI programs. Each needs an even number of ranks. */
#pragma once
#include <mpi.h>

#include "../check.h"

#define WORLD MPI_COMM_WORLD

/* `left` and `right` are the neighbours in a ring, and `partner` is the other rank of a pair. */
extern int rank, ranks, left, right, partner;

void point_to_point(void), wildcards(void), probes(void), threads(void);
void collectives(void), one_sided(void);
void flood(void), remap(void), resets(void);
