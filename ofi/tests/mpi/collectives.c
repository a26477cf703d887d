#include "programs.h"

static void with_count(MPI_Comm comm, int count)
{
    int me, size;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &size);
    size_t len = count * sizeof(long);
    long *out = malloc(len * size), *in = malloc(len * size), rank_sum = size * (size - 1) / 2;
    MPI_Request request;

    MPI_Bcast(fill(in, len, me), count, MPI_LONG, size - 1, comm);
    VERIFY(in, len, size - 1);

    MPI_Allgather(fill(out, len, me), count, MPI_LONG, in, count, MPI_LONG, comm);
    for (int from = 0; from < size; from++)
        VERIFY(in + from * count, len, from);

    for (int to = 0; to < size; to++)
        fill(out + to * count, len, me * size + to);
    MPI_Alltoall(out, count, MPI_LONG, in, count, MPI_LONG, comm);
    for (int from = 0; from < size; from++)
        VERIFY(in + from * count, len, from * size + me);

    MPI_Scatter(out, count, MPI_LONG, in, count, MPI_LONG, 0, comm);
    VERIFY(in, len, me);

    for (long i = 0; i < count * size; i++)
        out[i] = i + me;
    MPI_Iallreduce(out, in, count, MPI_LONG, MPI_SUM, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (long i = 0; i < count; i++)
        EQUAL(in[i], i * size + rank_sum);

    MPI_Reduce_scatter_block(out, in, count, MPI_LONG, MPI_MAX, comm);
    for (long i = 0; i < count; i++)
        EQUAL(in[i], me * count + i + size - 1);

    MPI_Scan(out, in, count, MPI_LONG, MPI_SUM, comm);
    for (long i = 0; i < count; i++)
        EQUAL(in[i], i * (me + 1) + me * (me + 1) / 2);
    free(out), free(in);
}

void collectives(void)
{
    const int counts[] = {1, 100, 3001, 150000};
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    for (size_t i = 0; i < COUNT(counts); i++) {
        with_count(WORLD, counts[i]);
        with_count(half, counts[i]);
    }
    MPI_Comm_free(&half);
}
