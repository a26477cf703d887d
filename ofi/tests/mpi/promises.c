/* Weft's promises, as an MPI program sees them. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "programs.h"

static long peak_kib(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

/* Posts `count` messages of `len` bytes, and then the one that the receiver wants first. */
static void flood_with(int count, int len)
{
    enum { FLOOD, LAST, PROBED, KINDS = 16 };
    char *kinds[KINDS];
    int word = 7;
    for (int i = 0; i < KINDS; i++)
        kinds[i] = patterned(len, i);
    if (rank % 2) {
        MPI_Request *requests = malloc(count * sizeof *requests);
        for (int i = 0; i < count; i++)
            MPI_Isend(kinds[i % KINDS], len, MPI_BYTE, partner, FLOOD, WORLD, &requests[i]);
        MPI_Send(&word, 1, MPI_INT, partner, LAST, WORLD);
        MPI_Send(&word, 1, MPI_INT, partner, PROBED, WORLD);
        for (int i = 0; i < count; i++)
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        free(requests);
    } else {
        char *in = malloc(len);
        MPI_Recv(&word, 1, MPI_INT, partner, LAST, WORLD, MPI_STATUS_IGNORE);
        MPI_Probe(MPI_ANY_SOURCE, PROBED, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(&word, 1, MPI_INT, partner, PROBED, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) {
            MPI_Recv(in, len, MPI_BYTE, partner, FLOOD, WORLD, MPI_STATUS_IGNORE);
            OK(memcmp(in, kinds[i % KINDS], len));
        }
        free(in);
    }
    for (int i = 0; i < KINDS; i++)
        free(kinds[i]);
    MPI_Barrier(WORLD);
}

/* Each flood is well over the default budget of 64 MiB. It reads the peak, so run it first. */
void flood(void)
{
    enum { BUDGET_KIB = 64 << 10, SLACK_KIB = 24 << 10 };
    long before = peak_kib();
    flood_with(40000, 4096);
    flood_with(8000, 40000);
    if (rank == 0)
        printf("the receiver grew by %ld MiB\n", (peak_kib() - before) >> 10);
    CHECK(rank % 2 || peak_kib() - before < BUDGET_KIB + SLACK_KIB);
}

/* Both buffers get new pages at the same address in every round. */
void remap(void)
{
    const size_t len = 1 << 20;
    const int access = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    char *out = mmap(0, 2 * len, access, flags, -1, 0), *in = out + len;
    for (int round = 0; round < 12; round++) {
        EQUAL(mmap(out, 2 * len, access, flags | MAP_FIXED, -1, 0), out);
        MPI_Sendrecv(fill(out, len, rank + round), len, MPI_BYTE, right, 0, in, len, MPI_BYTE, left, 0,
                     WORLD, MPI_STATUS_IGNORE);
        VERIFY(in, len, left + round);
    }
    OK(munmap(out, 2 * len));
}

/* Rank 0 runs the command in RESET, which breaks the job's connections, with messages under way. */
void resets(void)
{
    enum { ROUNDS = 20, N = 24 };
    CHECK(getenv("RESET"));
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Request requests[N];
        char *out[N], *in = malloc(1 << 21);
        int sum;
        for (int i = 0; i < N; i++) {
            int len = 1 << i % 22;
            MPI_Isend(out[i] = patterned(len, round + i), len, MPI_BYTE, right, 0, WORLD, &requests[i]);
        }
        for (int i = 0; i < N; i++) {
            if (rank == 0 && i == round)
                OK(system(getenv("RESET")));
            MPI_Recv(in, 1 << 21, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
            VERIFY(in, 1 << i % 22, round + i);
        }
        for (int i = 0; i < N; i++)
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE), free(out[i]);
        MPI_Allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, WORLD);
        EQUAL(sum, round * ranks);
        free(in);
    }
}
