/* fi_getinfo(3), fi_endpoint(3) and fi_av(3). */
#include "harness.h"

TEST(only_the_primary_capabilities_asked_for_are_enabled)
{
    a = NODE(.caps = FI_TAGGED | FI_SEND, .threading = FI_THREAD_DOMAIN);
    EQUAL(a->info->caps, FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
    EQUAL(a->info->domain_attr->threading, FI_THREAD_DOMAIN);
    EQUAL(a->info->ep_attr->type, FI_EP_RDM);
    EQUAL(a->info->mode, 0);
    fi_addr_t self = insert(a, a->name);
    EQUAL(fi_inject(a->ep, "", 0, self), -FI_EOPNOTSUPP);
    EQUAL(fi_trecv(a->ep, 0, 0, 0, ANY, 0, 0, 0), -FI_EOPNOTSUPP);
}

#define REFUSED(change)                                                                       \
    do {                                                                                      \
        struct fi_info *hints = hints_for(FI_MSG | FI_RMA), *info;                            \
        hints->change;                                                                        \
        EQUAL(fi_getinfo(API, 0, 0, 0, hints, &info), -FI_ENODATA);                           \
    } while (0)

TEST(hints_that_cannot_be_met_get_no_data)
{
    REFUSED(ep_attr->type = FI_EP_MSG);
    REFUSED(ep_attr->type = FI_EP_DGRAM);
    REFUSED(ep_attr->tx_ctx_cnt = 2);
    REFUSED(caps |= FI_HMEM);
    REFUSED(caps |= FI_FENCE);
    REFUSED(caps |= FI_RMA_EVENT);
    REFUSED(addr_format = FI_SOCKADDR_IN);
    REFUSED(tx_attr->inject_size = 1 << 20);
    REFUSED(tx_attr->msg_order = FI_ORDER_SAW);
    REFUSED(tx_attr->op_flags = FI_COMMIT_COMPLETE);
    REFUSED(rx_attr->comp_order = FI_ORDER_STRICT);
    REFUSED(domain_attr->cq_data_size = 9);
    REFUSED(domain_attr->mr_mode = FI_MR_BASIC);
    REFUSED(domain_attr->name = strdup("other"));
}

TEST(an_unknown_transport_fails_the_fabric)
{
    struct fi_info *info;
    struct fid_fabric *fabric;
    setenv("FABRIC_PROVIDER", "pigeon", 1);
    OK(fi_getinfo(API, 0, 0, 0, hints_for(0), &info));
    EQUAL(fi_fabric(info->fabric_attr, &fabric, 0), -FI_EINVAL);
}

TEST(an_endpoint_is_enabled_only_once_it_is_bound)
{
    a = NODE(.disabled = 1);
    b = NODE();
    EQUAL(fi_recv(a->ep, 0, 0, 0, ANY, 0), -FI_EOPBADSTATE);
    EQUAL(fi_enable(a->ep), -FI_ENOAV);
    EQUAL(fi_ep_bind(a->ep, &b->av->fid, 0), -FI_EDOMAIN);
    OK(fi_ep_bind(a->ep, &a->av->fid, 0));
    EQUAL(fi_enable(a->ep), -FI_ENOCQ);
    EQUAL(fi_ep_bind(a->ep, &a->tx->fid, FI_SELECTIVE_COMPLETION), -FI_EBADFLAGS);
    OK(fi_ep_bind(a->ep, &a->tx->fid, FI_TRANSMIT | FI_RECV));
    EQUAL(fi_ep_bind(a->ep, &a->rx->fid, FI_RECV), -FI_EINVAL);
    fi_addr_t early = insert(a, b->name);
    OK(fi_enable(a->ep));
    EQUAL(fi_ep_bind(a->ep, &a->rx->fid, FI_RECV), -FI_EOPBADSTATE);
    OK(fi_send(a->ep, "", 0, 0, early, CX(1)));
    success(a->tx, CX(1));
}

TEST(an_object_in_use_does_not_close)
{
    a = NODE(.counters = 1);
    void *used[] = {a->tx, a->av, a->sends, a->domain, a->fabric};
    for (size_t i = 0; i < COUNT(used); i++)
        EQUAL(fi_close(used[i]), -FI_EBUSY);
}

TEST(closing_discards_what_is_outstanding)
{
    PAIR();
    char room[8];
    OK(fi_trecv(a->ep, room, sizeof room, 0, ANY, 1, 0, CX(1)));
    OK(fi_tsend(a->ep, patterned(LARGE, 1), LARGE, 0, 0, 1, CX(2)));
    OK(fi_close(&a->ep->fid));
    a->ep = 0;
    nothing(a->rx);
    nothing(a->tx);
}

TEST(an_injection_outlives_its_endpoint)
{
    PAIR();
    char room[4];
    OK(fi_inject(a->ep, "bye", 4, 0));
    close_node(a);
    a = 0;
    OK(fi_recv(b->ep, room, sizeof room, 0, 0, CX(1)));
    success(b->rx, CX(1));
    OK(strcmp(room, "bye"));
}

TEST(what_is_not_offered_says_so)
{
    a = NODE();
    struct fid_ep *ep;
    struct fid_pep *passive;
    struct fid_cq *cq;
    struct fid_av *av;
    EQUAL(fi_scalable_ep(a->domain, a->info, &ep, 0), -FI_ENOSYS);
    EQUAL(fi_passive_ep(a->fabric, a->info, &passive, 0), -FI_ENOSYS);
    EQUAL(fi_connect(a->ep, a->name, 0, 0), -FI_ENOSYS);
    EQUAL(fi_cq_open(a->domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_SET}, &cq, 0), -FI_ENOSYS);
    EQUAL(fi_av_open(a->domain, &(struct fi_av_attr){.name = "shared"}, &av, 0), -FI_ENOSYS);
    size_t value, len = sizeof value;
    EQUAL(fi_getopt(&a->ep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &value, &len), -FI_ENOPROTOOPT);
}

TEST(bad_arguments_are_refused_and_lose_nothing)
{
    PAIR();
    char *bytes = patterned(LARGE, 1), room[8];
    struct iovec pieces[1] = {{bytes, 8}};
    struct fi_msg_tagged msg = {.msg_iov = pieces, .iov_count = 1, .context = CX(9)};
    EQUAL(fi_send(a->ep, bytes, 8, 0, 7, 0), -FI_EINVAL);
    EQUAL(fi_send(a->ep, 0, 8, 0, 0, 0), -FI_EINVAL);
    EQUAL(fi_send(a->ep, bytes, SIZE_MAX, 0, 0, 0), -FI_EMSGSIZE);
    EQUAL(fi_sendv(a->ep, pieces, 0, a->info->tx_attr->iov_limit + 1, 0, 0), -FI_EINVAL);
    EQUAL(fi_sendmsg(a->ep, 0, 0), -FI_EINVAL);
    EQUAL(fi_inject(a->ep, bytes, a->info->tx_attr->inject_size + 1, 0), -FI_EMSGSIZE);
    EQUAL(fi_tsendmsg(a->ep, &msg, FI_FENCE), -FI_EBADFLAGS);
    EQUAL(fi_tsendmsg(a->ep, &msg, FI_MATCH_COMPLETE), -FI_EBADFLAGS);
    EQUAL(fi_trecvmsg(b->ep, &msg, FI_DISCARD), -FI_EBADFLAGS);
    EQUAL(fi_trecvmsg(b->ep, &msg, FI_CLAIM), -FI_EINVAL);
    EQUAL(fi_recv(b->ep, room, 8, 0, 7, 0), -FI_EINVAL);
    EQUAL(fi_cq_read(b->rx, 0, 1), -FI_EINVAL);
    size_t len = 8;
    EQUAL(fi_getname(&a->ep->fid, room, &len), -FI_ETOOSMALL);
    EQUAL(len, sizeof a->name);
    OK(fi_inject(a->ep, bytes, 8, 0));
    OK(fi_recv(b->ep, room, 8, 0, ANY, CX(1)));
    success(b->rx, CX(1));
    VERIFY(room, 8, 1);
    nothing(a->tx);
}

TEST(an_alias_has_default_flags_of_its_own)
{
    PAIR(.cq_flags = FI_SELECTIVE_COMPLETION);
    struct fid_ep *loud = 0;
    OK(fi_ep_alias(a->ep, &loud, FI_TRANSMIT | FI_COMPLETION));
    OK(fi_send(a->ep, "", 0, 0, 0, CX(1)));
    OK(fi_send(loud, "", 0, 0, 0, CX(2)));
    success(a->tx, CX(2));
    EQUAL(fi_close(&a->ep->fid), -FI_EBUSY);
    OK(fi_close(&loud->fid));
    uint64_t flags = FI_TRANSMIT;
    OK(fi_control(&a->ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_TRANSMIT | FI_COMPLETION}));
    OK(fi_control(&a->ep->fid, FI_GETOPSFLAG, &flags));
    EQUAL(flags, FI_COMPLETION);
    OK(fi_send(a->ep, "", 0, 0, 0, CX(3)));
    success(a->tx, CX(3));
}

TEST(a_table_reuses_its_lowest_free_index_and_reports_bad_addresses)
{
    a = NODE();
    b = NODE();
    char names[3][FI_NAME_MAX], found[FI_NAME_MAX], text[256];
    memcpy(names[0], a->name, FI_NAME_MAX);
    memset(names[1], 0xff, FI_NAME_MAX);
    memcpy(names[2], b->name, FI_NAME_MAX);
    fi_addr_t addrs[3];
    int codes[3];
    EQUAL(fi_av_insert(a->av, names, 3, addrs, FI_SYNC_ERR, codes), 2);
    CHECK(addrs[0] == 0 && addrs[1] == FI_ADDR_NOTAVAIL && addrs[2] == 1);
    CHECK(!codes[0] && codes[1] && !codes[2]);
    OK(fi_av_lookup(a->av, 1, found, &(size_t){sizeof found}));
    OK(memcmp(found, b->name, sizeof found));
    OK(fi_av_remove(a->av, (fi_addr_t[]){0, 1}, 2, 0));
    EQUAL(fi_av_lookup(a->av, 1, found, &(size_t){sizeof found}), -FI_EINVAL);
    EQUAL(fi_inject(a->ep, "", 0, 1), -FI_EINVAL);
    EQUAL(fi_av_straddr(a->av, b->name, text, &(size_t){sizeof text}), text);
    EQUAL(fi_av_insertsvc(a->av, text, 0, addrs, 0, 0), 1);
    EQUAL(addrs[0], 0);
    OK(fi_inject(a->ep, "", 0, 0));
    OK(fi_recv(b->ep, 0, 0, 0, ANY, CX(1)));
    success(b->rx, CX(1));
}

TEST(an_event_queue_binds_and_stays_empty)
{
    a = NODE(.disabled = 1);
    struct fid_eq *eq;
    struct fi_eq_entry entry;
    uint32_t event;
    OK(fi_eq_open(a->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &eq, 0));
    OK(fi_ep_bind(a->ep, &eq->fid, 0));
    EQUAL(fi_eq_read(eq, &event, &entry, sizeof entry, 0), -FI_EAGAIN);
    EQUAL(fi_eq_sread(eq, &event, &entry, sizeof entry, 1, 0), -FI_EAGAIN);
    OK(fi_close(&eq->fid));
}
