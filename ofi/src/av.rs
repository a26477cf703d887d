//! `fi_av`. Both types are a table, and an `fi_addr_t` is an index into it.

use std::{
    collections::BTreeSet,
    ffi::{CStr, c_char, c_int},
    ptr::null,
};

use weft::{Address, PeerId};

use crate::{
    abi::*,
    call::{self, Close, Out, Result, ensure},
    domain::{self, Domain, Handle, State},
};

pub type Av = Handle<fid_av>;

#[derive(Default)]
pub struct Table {
    addresses: Vec<Option<Address>>,
    /// The manual wants the lowest free index to be used first.
    free: BTreeSet<usize>,
    /// The enabled endpoints that follow it.
    pub ports: Vec<usize>,
}

/// One endpoint's view of its table.
#[derive(Default)]
pub struct Peers {
    by_addr: Vec<Option<PeerId>>,
    by_index: Vec<Option<(PeerId, u64)>>,
}

impl Peers {
    /// Learns every address in `table`. Nothing is dialled until it is used.
    pub fn of(table: &Table, endpoint: &mut weft::Endpoint) -> Self {
        let mut peers = Self::default();
        for (addr, address) in table.addresses.iter().enumerate() {
            address.inspect(|address| peers.insert(addr, endpoint.add_peer(address)));
        }
        peers
    }

    fn insert(&mut self, addr: usize, peer: PeerId) {
        fn put<T>(all: &mut Vec<Option<T>>, at: usize, value: T) {
            all.resize_with(all.len().max(at + 1), || None);
            all[at] = Some(value);
        }
        put(&mut self.by_addr, addr, peer);
        put(&mut self.by_index, peer.index(), (peer, addr as u64));
    }

    /// The connection stays: the peer may still be sending to us.
    fn remove(&mut self, addr: usize) {
        if let Some(peer) = self.by_addr[addr].take() {
            self.by_index[peer.index()].take_if(|known| *known == (peer, addr as u64));
        }
    }

    #[inline]
    pub fn get(&self, addr: u64) -> Result<PeerId> {
        self.by_addr.get(addr as usize).copied().flatten().ok_or(FI_EINVAL)
    }

    #[inline]
    pub fn addr_of(&self, peer: PeerId) -> u64 {
        match self.by_index.get(peer.index()) {
            Some(Some((known, addr))) if *known == peer => *addr,
            _ => FI_ADDR_NOTAVAIL,
        }
    }
}

impl Close for Av {
    fn release(&self) -> Result {
        self.domain().control(|state| {
            let bound = state.ports.iter().any(|(_, port)| port.av == Some(self.key));
            ensure(!bound, FI_EBUSY).map(|()| drop(state.vectors.remove(self.key)))
        })
    }
}

pub extern "C" fn open(
    domain: &Domain,
    attr: Option<&mut fi_av_attr>,
    out: Out<*mut Av>,
    context: usize,
) -> c_int {
    call::open(out, || {
        let attr = attr.ok_or(FI_EINVAL)?;
        ensure(attr.name.is_null() && attr.flags & !FI_SYMMETRIC == 0, FI_ENOSYS)?;
        match attr.r#type {
            FI_AV_UNSPEC => attr.r#type = FI_AV_TABLE,
            FI_AV_MAP | FI_AV_TABLE => {}
            _ => return Err(FI_EINVAL),
        }
        let ops = table!(fi_ops { close: call::close::<Av>, bind: domain::bind });
        let fid = fid { fclass: FI_CLASS_AV, context, ops };
        let ops = table!(fi_ops_av {
            insert: insert,
            insertsvc: insert_text,
            remove: remove,
            lookup: lookup,
            straddr: to_text,
        });
        let key = domain.control(|state| state.vectors.insert(Table::default()));
        Ok(Av::new(fid_av { fid, ops }, domain, key, ()))
    })
}

fn add(State { vectors, ports, .. }: &mut State, key: usize, address: Address) -> u64 {
    let table = &mut vectors[key];
    let addr = table.free.pop_first().unwrap_or_else(|| {
        table.addresses.push(None);
        table.addresses.len() - 1
    });
    table.addresses[addr] = Some(address);
    for port in &table.ports {
        let port = &mut ports[*port];
        port.peers.insert(addr, port.weft.add_peer(&address));
    }
    addr as u64
}

/// # Safety
/// `addrs`, unless null, and `codes`, with `FI_SYNC_ERR`, have room for a result per address.
unsafe fn add_all(
    av: &Av,
    addresses: impl Iterator<Item = weft::Result<Address>>,
    addrs: *mut u64,
    flags: u64,
    codes: *mut c_int,
) -> Result<usize> {
    ensure(flags & !(FI_MORE | FI_SYNC_ERR) == 0, FI_EBADFLAGS)?;
    ensure(flags & FI_SYNC_ERR == 0 || !codes.is_null(), FI_EINVAL)?;
    let mut added = 0;
    for (at, address) in addresses.enumerate() {
        let (addr, code) = match address {
            Ok(address) => (av.domain().control(|state| add(state, av.key, address)), 0),
            Err(error) => (FI_ADDR_NOTAVAIL, call::explain(c"fi_av_insert", &error)),
        };
        added += usize::from(code == 0);
        // SAFETY: the caller's promise.
        unsafe {
            if !addrs.is_null() {
                addrs.add(at).write(addr);
            }
            if flags & FI_SYNC_ERR != 0 {
                codes.add(at).write(code);
            }
        }
    }
    Ok(added)
}

unsafe extern "C" fn insert(
    av: &Av,
    addresses: *const [u8; Address::LEN],
    count: usize,
    addrs: *mut u64,
    flags: u64,
    codes: *mut c_int,
) -> c_int {
    // SAFETY: each array has `count` elements.
    call::count(|| unsafe {
        let addresses = call::array(addresses, count)?.iter();
        add_all(av, addresses.map(|bytes| Address::from_bytes(bytes)), addrs, flags, codes)
    }) as c_int
}

unsafe extern "C" fn insert_text(
    av: &Av,
    node: *const c_char,
    service: *const c_char,
    addr: *mut u64,
    flags: u64,
    code: *mut c_int,
) -> c_int {
    // SAFETY: `node` is a C string, and the results have room for one.
    call::count(|| unsafe {
        ensure(!node.is_null() && service.is_null(), FI_EINVAL)?;
        let address = CStr::from_ptr(node).to_string_lossy().parse();
        add_all(av, std::iter::once(address), addr, flags, code)
    }) as c_int
}

unsafe extern "C" fn remove(av: &Av, addrs: *const u64, count: usize, flags: u64) -> c_int {
    call::status(|| {
        ensure(flags == 0, FI_EBADFLAGS)?;
        // SAFETY: the array has `count` elements.
        let addrs = unsafe { call::array(addrs, count) }?;
        av.domain().control(|State { vectors, ports, .. }| {
            let table = &mut vectors[av.key];
            addrs.iter().map(|addr| *addr as usize).try_for_each(|addr| {
                table.addresses.get_mut(addr).and_then(Option::take).ok_or(FI_EINVAL)?;
                table.free.insert(addr);
                table.ports.iter().for_each(|port| ports[*port].peers.remove(addr));
                Ok(())
            })
        })
    })
}

unsafe extern "C" fn lookup(av: &Av, addr: usize, out: *mut u8, room: Option<&mut usize>) -> c_int {
    call::status(|| {
        let address = av.domain().control(|state| *state.vectors[av.key].addresses.get(addr)?);
        // SAFETY: `room` is the size of `out`.
        unsafe { call::copy_out(&address.ok_or(FI_EINVAL)?.to_bytes(), out, room) }.map(drop)
    })
}

unsafe extern "C" fn to_text(
    _: &Av,
    address: Option<&[u8; Address::LEN]>,
    out: *mut c_char,
    room: Option<&mut usize>,
) -> *const c_char {
    let status = call::status(|| {
        let (address, room) = address.zip(room).ok_or(FI_EINVAL)?;
        let text = Address::from_bytes(address).map_err(|_| FI_EINVAL)?.to_string();
        // SAFETY: `room` is the size of `out`.
        unsafe { call::copy_text(text.as_bytes(), out, *room) };
        *room = text.len() + 1;
        Ok(())
    });
    if status == 0 { out } else { null() }
}
