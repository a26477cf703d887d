/* Runs the programs that the arguments name. */
#include <unistd.h>

#include "programs.h"

enum { WATCHDOG_SECONDS = 240 };

int rank, ranks, left, right, partner;

static const struct {
    const char *name;
    void (*run)(void);
} programs[] = {
    {"point-to-point", point_to_point}, {"wildcards", wildcards}, {"probes", probes},
    {"threads", threads}, {"collectives", collectives}, {"one-sided", one_sided},
    {"flood", flood}, {"remap", remap}, {"resets", resets},
};

int main(int argc, char **argv)
{
    int wanted = MPI_THREAD_SINGLE, given;
    for (int arg = 1; arg < argc; arg++)
        if (!strcmp(argv[arg], "threads"))
            wanted = MPI_THREAD_MULTIPLE;
    alarm(WATCHDOG_SECONDS);
    MPI_Init_thread(&argc, &argv, wanted, &given);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(ranks % 2 == 0 && given >= wanted);
    left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks, partner = rank ^ 1;
    for (int arg = 1; arg < argc; arg++) {
        size_t at = 0;
        while (strcmp(programs[at].name, argv[arg]))
            CHECK(++at < COUNT(programs));
        programs[at].run();
        MPI_Barrier(WORLD);
        if (rank == 0)
            printf("%s passed\n", argv[arg]), fflush(stdout);
    }
    MPI_Finalize();
}
