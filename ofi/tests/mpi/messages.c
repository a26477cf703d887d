#include <pthread.h>

#include "programs.h"

static const int sizes[] = {0, 1, 8, 255, 4097, 16384, 16385, 65537, 1 << 20, (5 << 20) + 3};

static int bytes_of(const MPI_Status *status)
{
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}

static void every_size_round_the_ring(void)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        int len = sizes[i];
        char *out = patterned(len, rank + i), *in = malloc(len + 1);
        MPI_Status status;
        MPI_Request request;
        MPI_Sendrecv(out, len, MPI_BYTE, right, i, in, len + 1, MPI_BYTE, left, i, WORLD, &status);
        EQUAL(bytes_of(&status), len);
        VERIFY(in, len, left + i);
        MPI_Issend(out, len, MPI_BYTE, left, i, WORLD, &request);
        MPI_Recv(in, len, MPI_BYTE, right, i, WORLD, &status);
        MPI_Wait(&request, &status);
        VERIFY(in, len, right + i);
        MPI_Sendrecv(out, len, MPI_BYTE, rank, i, in, len, MPI_BYTE, rank, i, WORLD, &status);
        VERIFY(in, len, rank + i);
        free(out), free(in);
    }
}

static void sizes_do_not_overtake_each_other(void)
{
    enum { N = 60, MOST = 65537 };
    MPI_Request requests[N];
    char *out[N], *in = malloc(MOST);
    for (int i = 0; i < N; i++) {
        int len = sizes[i * 5 % 8];
        MPI_Isend(out[i] = patterned(len, i), len, MPI_BYTE, right, 0, WORLD, &requests[i]);
    }
    for (int i = 0; i < N; i++) {
        MPI_Status status;
        MPI_Recv(in, MOST, MPI_BYTE, left, 0, WORLD, &status);
        EQUAL(bytes_of(&status), sizes[i * 5 % 8]);
        VERIFY(in, bytes_of(&status), i);
    }
    for (int i = 0; i < N; i++)
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE), free(out[i]);
    free(in);
}

static void strided_data(void)
{
    enum { BLOCKS = 40, BLOCK = 3000 };
    static int out[BLOCKS][2 * BLOCK], in[BLOCKS][2 * BLOCK];
    MPI_Datatype halves;
    MPI_Type_vector(BLOCKS, BLOCK, 2 * BLOCK, MPI_INT, &halves);
    MPI_Type_commit(&halves);
    for (int i = 0; i < BLOCKS; i++)
        fill(out[i], sizeof out[i], rank + i);
    MPI_Sendrecv(out, 1, halves, right, 0, in, 1, halves, left, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < BLOCKS; i++) {
        VERIFY(in[i], sizeof in[i] / 2, left + i);
        EQUAL(in[i][BLOCK], 0);
    }
    MPI_Type_free(&halves);
}

static void cancel_and_truncate(void)
{
    MPI_Comm comm;
    MPI_Request request;
    MPI_Status status;
    int pair[2] = {1, 2}, room, cancelled, class;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Irecv(&room, 1, MPI_INT, left, 0, comm, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
    MPI_Barrier(WORLD);
    MPI_Isend(pair, 2, MPI_INT, right, 0, comm, &request);
    MPI_Error_class(MPI_Recv(&room, 1, MPI_INT, left, 0, comm, &status), &class);
    EQUAL(class, MPI_ERR_TRUNCATE);
    MPI_Wait(&request, &status);
    MPI_Comm_free(&comm);
}

void point_to_point(void)
{
    every_size_round_the_ring();
    sizes_do_not_overtake_each_other();
    strided_data();
    cancel_and_truncate();
}

/* Everyone sends to everyone, and each sender's order holds whatever the receive leaves open. */
void wildcards(void)
{
    enum { EACH = 300 };
    int *values = malloc(EACH * sizeof *values), *next = calloc(ranks, sizeof *next);
    MPI_Request *requests = malloc(EACH * ranks * sizeof *requests);
    for (int i = 0; i < EACH; i++)
        for (int to = 0; to < ranks; to++)
            values[i] = i, MPI_Isend(&values[i], 1, MPI_INT, to, i % 7, WORLD, &requests[i * ranks + to]);
    for (int i = 0; i < EACH * ranks; i++) {
        int behind = 0, value;
        for (int from = 0; from < ranks; from++)
            behind = next[from] < next[behind] ? from : behind;
        MPI_Status status;
        MPI_Recv(&value, 1, MPI_INT, i % 3 ? behind : MPI_ANY_SOURCE,
                 i % 3 == 1 ? next[behind] % 7 : MPI_ANY_TAG, WORLD, &status);
        EQUAL(value, next[status.MPI_SOURCE]++);
        EQUAL(status.MPI_TAG, value % 7);
    }
    for (int i = 0; i < EACH * ranks; i++)
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);

    /* Receives that are already posted match in the order of posting. */
    int got[3];
    MPI_Irecv(&got[0], 1, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &requests[0]);
    MPI_Irecv(&got[1], 1, MPI_INT, left, MPI_ANY_TAG, WORLD, &requests[1]);
    MPI_Irecv(&got[2], 1, MPI_INT, left, 1, WORLD, &requests[2]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < 3; i++)
        MPI_Send(&i, 1, MPI_INT, right, 1, WORLD);
    for (int i = 0; i < 3; i++) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        EQUAL(got[i], i);
    }
    free(values), free(next), free(requests);
}

void probes(void)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        int len = sizes[i], found;
        char *out = patterned(len, i), *in = malloc(len + 1);
        MPI_Request requests[2];
        MPI_Status status;
        MPI_Message message;
        MPI_Iprobe(MPI_ANY_SOURCE, 999, WORLD, &found, &status);
        CHECK(!found);
        MPI_Isend(out, len, MPI_BYTE, right, i, WORLD, &requests[0]);
        MPI_Isend("second", 7, MPI_BYTE, right, i, WORLD, &requests[1]);
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_SOURCE == left && status.MPI_TAG == (int)i && bytes_of(&status) == len);
        MPI_Mprobe(left, i, WORLD, &message, &status);
        EQUAL(bytes_of(&status), len);
        char second[7];
        MPI_Recv(second, 7, MPI_BYTE, left, i, WORLD, &status);
        OK(strcmp(second, "second"));
        MPI_Mrecv(in, len, MPI_BYTE, &message, &status);
        VERIFY(in, len, i);
        MPI_Wait(&requests[0], &status), MPI_Wait(&requests[1], &status);
        free(out), free(in);
    }
}

static void *converse(void *number)
{
    int tag = (intptr_t)number;
    for (int i = 0; i < 40; i++) {
        int len = sizes[i % 8];
        char *out = patterned(len, tag + i), *in = malloc(len + 1);
        MPI_Sendrecv(out, len, MPI_BYTE, partner, tag, in, len, MPI_BYTE, partner, tag, WORLD,
                     MPI_STATUS_IGNORE);
        VERIFY(in, len, tag + i);
        free(out), free(in);
    }
    return 0;
}

void threads(void)
{
    pthread_t all[3];
    for (size_t i = 0; i < COUNT(all); i++)
        OK(pthread_create(&all[i], 0, converse, (void *)i));
    for (size_t i = 0; i < COUNT(all); i++)
        OK(pthread_join(all[i], 0));
}
