//! Messages and remote memory over shared memory, RDMA and TCP.
