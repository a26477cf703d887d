//! The tables of functions through which C calls an object.

/// The address of a C function.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Slot(pub *const ());

// SAFETY: it points at code, which never changes.
unsafe impl Sync for Slot {}

/// Stands in for a function of any signature: C's callers clean up their own arguments.
extern "C" fn unsupported() -> isize {
    -super::FI_ENOSYS as isize
}

macro_rules! tables {
    ($($name:ident { $($slot:ident),* $(,)? })*) => {
        structs! { $($name { size: usize, $($slot: Slot),* })* }
        $(impl $name {
            /// Every call answers `-FI_ENOSYS`.
            pub const UNSUPPORTED: Self =
                Self { size: size_of::<Self>(), $($slot: Slot(unsupported as _)),* };
        })*
    };
}

/// A table with the given functions, in which the rest answer `-FI_ENOSYS`.
macro_rules! table {
    ($name:ident { $($slot:ident: $function:expr),* $(,)? }) => {
        &const { $name { $($slot: $crate::abi::Slot($function as _),)* ..$name::UNSUPPORTED } }
    };
}
pub(crate) use table;

tables! {
    fi_ops { close, bind, control, ops_open, tostr, ops_set }
    fi_ops_fabric { domain, passive_ep, eq_open, wait_open, trywait, domain2 }
    fi_ops_domain {
        av_open, cq_open, endpoint, scalable_ep, cntr_open, poll_open, stx_ctx, srx_ctx,
        query_atomic, query_collective, endpoint2,
    }
    fi_ops_mr { reg, regv, regattr }
    fi_ops_eq { read, readerr, write, sread, strerror }
    fi_ops_av { insert, insertsvc, insertsym, remove, lookup, straddr, av_set }
    fi_ops_cq { read, readfrom, readerr, sread, sreadfrom, signal, strerror }
    fi_ops_cntr { read, readerr, add, set, wait, adderr, seterr }
    fi_ops_ep { cancel, getopt, setopt, tx_ctx, rx_ctx, rx_size_left, tx_size_left }
    fi_ops_cm { setname, getname, getpeer, connect, listen, accept, reject, shutdown, join }
    fi_ops_msg { recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata }
    fi_ops_tagged { recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata }
    fi_ops_rma { read, readv, readmsg, write, writev, writemsg, inject, writedata, injectdata }
    fi_ops_atomic {
        write, writev, writemsg, inject, readwrite, readwritev, readwritemsg,
        compwrite, compwritev, compwritemsg, writevalid, readwritevalid, compwritevalid,
    }
    fi_ops_collective {
        barrier, broadcast, alltoall, allreduce, allgather, reduce_scatter, reduce, scatter, gather,
        msg, barrier2,
    }
}
