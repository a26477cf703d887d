#include "harness.h"

#include <sys/wait.h>

enum { WATCHDOG_SECONDS = 60 };

struct node *a, *b;
static struct {
    const char *name;
    void (*body)(void);
} cases[128];
static size_t enrolled;

void enroll(const char *name, void (*body)(void))
{
    CHECK(enrolled < COUNT(cases));
    cases[enrolled].name = name;
    cases[enrolled++].body = body;
}

struct fi_info *hints_for(uint64_t caps)
{
    struct fi_info *hints = fi_allocinfo();
    hints->caps = caps;
    hints->fabric_attr->prov_name = strdup("weft");
    return hints;
}

static struct fid_cntr *bind_counter(struct node *node, uint64_t flags)
{
    struct fid_cntr *counter;
    OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_FD}, &counter, 0));
    OK(fi_ep_bind(node->ep, &counter->fid, flags));
    return counter;
}

struct node *open_node(struct options options)
{
    struct node *node = calloc(1, sizeof *node);
    struct fi_info *hints = hints_for(options.caps ?: EVERYTHING);
    hints->domain_attr->threading = options.threading;
    hints->domain_attr->mr_mode = options.mr_mode;
    OK(fi_getinfo(API, 0, 0, 0, hints, &node->info));
    fi_freeinfo(hints);
    OK(fi_fabric(node->info->fabric_attr, &node->fabric, 0));
    OK(fi_domain(node->fabric, node->info, &node->domain, 0));
    OK(fi_av_open(node->domain, &(struct fi_av_attr){.type = options.av_type}, &node->av, 0));
    struct fi_cq_attr cq = {.format = options.format ?: FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD};
    OK(fi_cq_open(node->domain, &cq, &node->tx, 0));
    OK(fi_cq_open(node->domain, &cq, &node->rx, 0));
    OK(fi_endpoint(node->domain, node->info, &node->ep, node));
    OK(fi_getname(&node->ep->fid, node->name, &(size_t){sizeof node->name}));
    if (options.counters) {
        node->sends = bind_counter(node, FI_SEND);
        node->receives = bind_counter(node, FI_RECV);
        node->reads = bind_counter(node, FI_READ);
        node->writes = bind_counter(node, FI_WRITE);
    }
    if (options.disabled)
        return node;
    OK(fi_ep_bind(node->ep, &node->av->fid, 0));
    OK(fi_ep_bind(node->ep, &node->tx->fid, FI_TRANSMIT | options.cq_flags));
    OK(fi_ep_bind(node->ep, &node->rx->fid, FI_RECV | options.cq_flags));
    OK(fi_enable(node->ep));
    return node;
}

void close_node(struct node *node)
{
    void *all[] = {node->ep, node->sends, node->receives, node->reads,  node->writes,
                   node->tx, node->rx,    node->av,       node->domain, node->fabric};
    for (size_t i = 0; i < COUNT(all); i++)
        if (all[i])
            OK(fi_close(all[i]));
    fi_freeinfo(node->info);
    free(node);
}

fi_addr_t insert(struct node *node, const void *name)
{
    fi_addr_t addr;
    EQUAL(fi_av_insert(node->av, name, 1, &addr, 0, 0), 1);
    return addr;
}

void open_pair(struct options options)
{
    a = open_node(options);
    b = open_node(options);
    OK(insert(a, b->name));
    OK(insert(b, a->name));
}

struct fi_cq_tagged_entry success(struct fid_cq *cq, void *context)
{
    struct fi_cq_tagged_entry entry = {0};
    ssize_t count = fi_cq_sread(cq, &entry, 1, 0, -1);
    struct fi_cq_err_entry error = {0};
    if (count == -FI_EAVAIL && fi_cq_readerr(cq, &error, 0) == 1)
        fprintf(stderr, "%p: %s\n", error.op_context, (char *)error.err_data);
    EQUAL(count, 1);
    EQUAL(entry.op_context, context);
    return entry;
}

struct fi_cq_err_entry failure(struct fid_cq *cq, void *context, int code)
{
    struct fi_cq_err_entry entry = {0};
    EQUAL(fi_cq_sread(cq, &entry, 1, 0, -1), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(cq, &entry, 0), 1);
    EQUAL(entry.err, code);
    EQUAL(entry.op_context, context);
    return entry;
}

void nothing(struct fid_cq *cq)
{
    EQUAL(fi_cq_read(cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
}

/* Runs the cases whose names contain the argument, or all of them. */
int main(int argc, char **argv)
{
    int passed = 0, failed = 0;
    for (size_t i = 0; i < enrolled; i++) {
        if (argc > 1 && !strstr(cases[i].name, argv[1]))
            continue;
        pid_t child = fork();
        if (child == 0) {
            alarm(WATCHDOG_SECONDS);
            cases[i].body();
            if (a)
                close_node(a);
            if (b)
                close_node(b);
            exit(0);
        }
        int status;
        EQUAL(waitpid(child, &status, 0), child);
        if (status)
            fprintf(stderr, "FAILED %s (wait status %d)\n", cases[i].name, status);
        status ? failed++ : passed++;
    }
    printf("libfabric %d.%d: %d passed, %d failed\n", FI_MAJOR(fi_version()),
           FI_MINOR(fi_version()), passed, failed);
    return failed || !passed;
}
