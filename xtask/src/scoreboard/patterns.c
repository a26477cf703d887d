// The patterns of `weft bench` for MPI, with the same buffers, pinning and warm-up.
//   patterns PATTERN[-touch] SECONDS CPU CPU SIZE...
// Prints lines like those of `weft bench --json`.
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { WINDOW = 32, BURST = 64, STEP = 16, TAG = 1, TURN = 0, EACH_IN_TURN = -100 };

static int rank, ranks, size, touch, verifying, window;
static double seconds;
static char *outgoing[WINDOW], *incoming[WINDOW];
static volatile uint64_t sink;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "patterns: %s\n", what);
    MPI_Abort(WORLD, 1);
}

// With more ranks than CPUs, a rank that has nothing to do gives its CPU up.
static void finish(MPI_Request *request) {
    if (ranks <= 2) {
        MPI_Wait(request, MPI_STATUS_IGNORE);
        return;
    }
    for (int done; MPI_Test(request, &done, MPI_STATUS_IGNORE), !done;) sched_yield();
}

static char pattern_at(size_t at) { return (at + 1) * 0x9e3779b97f4a7c15 >> 56; }

static void start_send(int slot, int to, MPI_Request *request) {
    if (touch && !verifying) memset(outgoing[slot], 0x5a, size);
    MPI_Isend(outgoing[slot], size, MPI_BYTE, to, TAG, WORLD, request);
}

static void start_receive(int slot, int from, MPI_Request *request) {
    if (verifying) memset(incoming[slot], 0, size);
    MPI_Irecv(incoming[slot], size, MPI_BYTE, from, TAG, WORLD, request);
}

static void end_receive(int slot, MPI_Request *request) {
    finish(request);
    if (verifying) {
        require(!memcmp(incoming[slot], outgoing[0], size), "wrong bytes arrived");
    } else if (touch) {
        const uint64_t *words = (void *)incoming[slot];
        uint64_t sum = 0;
        for (int index = 0; index < (size + 7) / 8; index++) sum += words[index];
        sink = sum;
    }
}

static void turn(int from) {
    if (rank == from) MPI_Send(NULL, 0, MPI_BYTE, !rank, TURN, WORLD);
    else MPI_Recv(NULL, 0, MPI_BYTE, from, TURN, WORLD, MPI_STATUS_IGNORE);
}

static void latency(long count) {
    MPI_Request send = MPI_REQUEST_NULL, receive;
    for (long half = rank; half < 2 * count + rank; half++) {
        if (half % 2 == 0) {
            start_send(0, !rank, &send);
        } else {
            start_receive(0, !rank, &receive);
            finish(&send);
            end_receive(0, &receive);
        }
    }
    finish(&send);
}

// A sliding window in each direction.
static void exchange(long sends, int to, long receives, int from) {
    MPI_Request sending[WINDOW], receiving[WINDOW];
    long most = sends > receives ? sends : receives;
    for (long next = 0, slot = 0; next < most + window; next++) {
        long oldest = next - window;
        if (oldest >= 0 && oldest < receives) end_receive(slot, &receiving[slot]);
        if (next < receives) start_receive(slot, from == EACH_IN_TURN ? 1 + next % (ranks - 1) : from, &receiving[slot]);
        if (oldest >= 0 && oldest < sends) finish(&sending[slot]);
        if (next < sends) start_send(slot, to, &sending[slot]);
        if (++slot == window) slot = 0;
    }
}

// MPI does not hold an eager sender back, and its unexpected path is slow, so small messages go
// quickest in acknowledged bursts.
static void stream(long count) {
    if (touch || verifying) {
        exchange(rank ? 0 : count, 1, rank ? count : 0, 0);
        return;
    }
    for (MPI_Request requests[BURST]; count > 0; count -= BURST, turn(1)) {
        int burst = count < BURST ? count : BURST;
        for (int index = 0; index < burst; index++) {
            if (rank) start_receive(0, 0, &requests[index]);
            else start_send(0, 1, &requests[index]);
        }
        for (int index = 0; index < burst; index++) finish(&requests[index]);
    }
}

static void both(long count) { exchange(count, !rank, count, !rank); }

// Not from any source: on UCX, MPICH 5.0.2 may never complete such a receive if its message came first.
static void many_to_one(long count) {
    exchange(rank ? count : 0, 0, rank ? 0 : count * (ranks - 1), EACH_IN_TURN);
}

static void unexpected(long count) {
    if (!rank) exchange(count, 1, 0, 0);
    for (MPI_Request receive; rank && count--;) {
        MPI_Probe(0, TAG, WORLD, MPI_STATUS_IGNORE);
        start_receive(0, 0, &receive);
        end_receive(0, &receive);
    }
}

static void ring(long count) {
    for (MPI_Request send, receive; count--;) {
        start_receive(0, (rank + ranks - 1) % ranks, &receive);
        start_send(0, (rank + 1) % ranks, &send);
        end_receive(0, &receive);
        finish(&send);
    }
}

// The seconds of one iteration, from the first round that was meant to be long enough, and was.
static double measure(void (*body)(long)) {
    double mean = 0;
    for (long count = 1, planned = 0;;) {
        MPI_Request request;
        MPI_Ibcast(&count, 1, MPI_LONG, 0, WORLD, &request);
        finish(&request);
        if (!count) return mean;
        double start = MPI_Wtime();
        body(count);
        MPI_Ibarrier(WORLD, &request);
        finish(&request);
        double took = MPI_Wtime() - start, short_by = seconds / took;
        mean = took / count;
        int done = planned && short_by < 1.6;
        planned = short_by < 30;
        count *= planned ? short_by : 8;
        count = done ? 0 : count < 2 ? 2 : count;
    }
}

static void report(const char *test, const char *kind, double value, const char *unit) {
    const char *form = "{\"test\":\"%s\",\"case\":\"%s\",\"size\":%d,\"value\":%.3f,\"unit\":\"%s\"}\n";
    if (!rank) printf(form, test, kind, size, value, unit);
}

static double measure_size(void (*body)(long)) {
    int buffers = touch ? (1 << 20) / (size ? size : 1) : 1;
    buffers = !touch ? 1 : buffers < 2 ? 2 : buffers > WINDOW ? WINDOW : buffers;
    for (int slot = 0; slot < WINDOW; slot++) {
        for (int side = 0; side < 2; side++) {
            char **pool = side ? incoming : outgoing;
            pool[slot] = slot < buffers ? malloc(size + 8) : pool[0];
            require(pool[slot] != NULL, "out of memory");
            if (slot < buffers) memset(pool[slot], 1, size + 8);
        }
    }
    window = touch ? buffers : WINDOW;
    double mean = measure(body);
    for (int at = 0; at < size; at++) outgoing[0][at] = pattern_at(at);
    verifying = window = 1;
    body(1);
    verifying = 0;
    for (int slot = 0; slot < buffers; slot++) free(outgoing[slot]), free(incoming[slot]);
    return mean;
}

// Matching: rank 1 keeps a queue of `depth` entries, of which each step replaces 16.
// MPI has no tag mask, so a masked receive takes any source.
static int depth, source;
static MPI_Request *posted;
static uint64_t *cells;

static int pick(int start, int index) { return (start + index * (depth / STEP)) & (depth - 1); }
static void put(uint64_t entry) { MPI_Send(&entry, 8, MPI_BYTE, 1, entry + 1, WORLD); }
static void post(int entry) { MPI_Irecv(&cells[entry], 8, MPI_BYTE, source, entry + 1, WORLD, &posted[entry]); }
static void matched(int entry) { finish(&posted[entry]), require(cells[entry] == (uint64_t)entry, "a wrong match"); }

static void among_posted(long count) {
    for (; count--; turn(1)) {
        for (int start = lrand48(), index = 0; index < STEP; index++) {
            int entry = pick(start % depth, index);
            if (rank) matched(entry), post(entry);
            else put(entry);
        }
    }
}

static void among_unmatched(long count) {
    for (; count--; turn(0)) {
        int start = lrand48() % depth;
        for (int index = 0; rank && index < STEP; index++) post(pick(start, index)), matched(pick(start, index));
        turn(1);
        for (int index = 0; !rank && index < STEP; index++) put(pick(start, index));
    }
}

static void matching(int is_posted, int masked) {
    char kind[40];
    source = masked ? MPI_ANY_SOURCE : 0;
    posted = calloc(depth, sizeof *posted), cells = calloc(depth, sizeof *cells);
    require(posted && cells, "out of memory");
    srand48(depth);
    for (int entry = 0; entry < depth; entry++) {
        if (is_posted && rank) post(entry);
        if (!is_posted && !rank) put(entry);
    }
    MPI_Barrier(WORLD);
    double step = measure(is_posted ? among_posted : among_unmatched);
    for (int entry = 0; entry < depth; entry++) {
        if (is_posted && !rank) put(entry);
        if (!is_posted && rank) post(entry);
        if (rank) matched(entry);
    }
    MPI_Barrier(WORLD);
    free(posted), free(cells);
    snprintf(kind, sizeof kind, "%s %s %d", is_posted ? "posted" : "unmatched", masked ? "masked" : "exact", depth);
    report("matching", kind, step / STEP * 1e9, "ns");
}

static void run(const char *test) {
    char kind[40];
    if (!strcmp(test, "latency")) {
        report(test, "", measure_size(latency) / 2 * 1e9, "ns");
    } else if (!strcmp(test, "stream")) {
        report(test, "", 1 / measure_size(stream), "msg/s");
    } else if (!strcmp(test, "both")) {
        report(test, "", 2 / measure_size(both), "msg/s");
    } else if (!strcmp(test, "unexpected")) {
        report(test, "", 1 / measure_size(unexpected), "msg/s");
    } else if (!strcmp(test, "many-to-one")) {
        snprintf(kind, sizeof kind, "%d senders", ranks - 1);
        report(test, kind, (ranks - 1) / measure_size(many_to_one), "msg/s");
    } else if (!strcmp(test, "ring")) {
        snprintf(kind, sizeof kind, "%d processes", ranks);
        report(test, kind, measure_size(ring) * 1e9, "ns");
    } else {
        require(!strcmp(test, "matching"), "unknown pattern");
        // On UCX, MPICH 5.0.2 hangs in the last variant: see `many_to_one`.
        const char *netmod = getenv("MPIR_CVAR_CH4_NETMOD");
        int variants = netmod && !strcmp(netmod, "ucx") ? 3 : 4;
        for (int variant = 0; variant < variants; variant++)
            for (size = 8, depth = 16; depth <= 65536; depth *= 16) matching(variant < 2, variant % 2);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    require(argc > 5 && ranks > 1, "usage: mpiexec -n 2 patterns PATTERN[-touch] SECONDS CPU CPU SIZE...");
    char *suffix = strstr(argv[1], "-touch");
    if ((touch = suffix != NULL)) *suffix = 0;
    seconds = atof(argv[2]);
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[3 + rank % 2]), &cpus);
    require(!sched_setaffinity(0, sizeof cpus, &cpus), "cannot pin");
    for (int index = 5; index < argc; index++) size = atoi(argv[index]), run(argv[1]);
    MPI_Finalize();
}
