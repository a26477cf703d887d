//! The opened providers, and the threads that their endpoints share.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use weft_core::{Buffer, Capabilities, Error, ErrorKind, Provider, Result, Settings};
use weft_link::{Links, fork_generation};
use weft_loopback::Loopback;
use weft_protocol::{Offered, Policies, Prepared, Setup, WIRE_VERSION};

use crate::{
    Config, Endpoint,
    driver::{Descriptor, Driver},
    guard,
    pinner::Pinner,
    service::Service,
};

/// The providers that a [`Config`] selects, opened once for any number of [`Endpoint`]s.
///
/// Clones are the same fabric. Its service thread ends with the last clone and the last endpoint.
#[derive(Clone)]
pub struct Fabric(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    providers: Vec<Prepared>,
    own: Prepared,
    budget: usize,
    allocation_limit: usize,
    link: weft_link::Options,
    pub close_timeout: Duration,
    pub spin: Duration,
    pub service: Arc<Service>,
    thread: Option<JoinHandle<()>>,
    pinner: Option<Pinner>,
    biased: bool,
    born: u64,
}

impl Fabric {
    /// Opens what the environment selects: [`open`](Self::open) with [`Config::from_env`].
    pub fn new() -> Result<Self> {
        Self::open(Config::from_env()?)
    }

    /// Opens the providers that `config` selects. One that it names and that is unusable is an error.
    pub fn open(config: Config) -> Result<Self> {
        // Before any thread is started, this is quick.
        let biased = guard::register();
        let resolved = config.resolve()?;
        let domain = Loopback::new().open(&Settings::default())?;
        let mut policies = Policies::derive(domain.info());
        // A program that sends to itself expects the limit that its peers get.
        policies.eager_limit =
            resolved.providers.iter().map(|one| one.policies.eager_limit).max().unwrap_or(0);
        let own = Offered { name: "loopback".into(), domain, policies };
        let prepare = |offered| Prepared::new(offered, Instant::now);
        let providers: Vec<_> = resolved.providers.into_iter().map(prepare).collect();
        let pinner = Pinner::start(&providers)?;
        let (service, thread) = Service::start()?;
        Ok(Self(Arc::new(Inner {
            providers,
            own: prepare(own),
            budget: resolved.budget,
            allocation_limit: resolved.untagged_limit,
            link: weft_link::Options { wire_version: WIRE_VERSION, ..resolved.link },
            close_timeout: resolved.close_timeout,
            spin: resolved.spin,
            service,
            thread: Some(thread),
            pinner,
            biased,
            born: fork_generation(),
        })))
    }

    /// Opens an endpoint, with an address of its own.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let inner = &*self.0;
        if inner.is_inherited() {
            return Err(Error::new(
                ErrorKind::Closed,
                "this fabric belongs to the parent process; open a new one",
            ));
        }
        let links = Links::open(inner.link.clone())?;
        let address = links.address();
        let descriptor = Arc::new(Descriptor::new()?);
        let make = |key| {
            let (service, sleeper) = (Arc::downgrade(&inner.service), Arc::downgrade(&descriptor));
            let born = inner.born;
            let setup = Setup {
                providers: inner.providers.clone(),
                own: inner.own.clone(),
                budget: inner.budget,
                allocation_limit: inner.allocation_limit,
                peer_timeout: inner.link.peer_timeout,
                first_generation: RandomState::new().hash_one(address) as u32,
                wake: Arc::new(move || {
                    // A forked child shares its parent's timers.
                    if born == fork_generation()
                        && let Some((service, sleeper)) = service.upgrade().zip(sleeper.upgrade())
                    {
                        service.summon(key);
                        sleeper.raise();
                    }
                }),
            };
            Driver::new(setup, links, descriptor.clone())
        };
        let (key, shared) = inner.service.add(make, inner.biased)?;
        Ok(Endpoint::new(self.clone(), key, shared, address, descriptor))
    }

    /// Allocates `len` zero bytes that move fastest on this fabric: peers on the same host map them,
    /// and RDMA devices keep them registered.
    ///
    /// ```
    /// let mut buffer = weft::Fabric::new()?.alloc(1 << 20)?;
    /// buffer.fill(7);
    /// # Ok::<(), weft::Error>(())
    /// ```
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        let mut domains = self.0.providers.iter().map(|prepared| &prepared.offered.domain);
        match domains.find(|domain| domain.info().capabilities.contains(Capabilities::MAP)) {
            Some(domain) => domain.allocate(len),
            None => weft_core::zeroed(len).map(Buffer::from),
        }
    }
}

impl Inner {
    /// Whether this is a forked child's copy, whose threads and connections are the parent's.
    pub fn is_inherited(&self) -> bool {
        self.born != fork_generation()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_inherited() {
            std::mem::forget((thread, self.pinner.take(), self.providers.clone()));
        } else {
            self.service.stop();
            thread
                .filter(|thread| thread.thread().id() != std::thread::current().id())
                .map(JoinHandle::join);
        }
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> =
            self.0.providers.iter().map(|prepared| &prepared.offered.name).collect();
        f.debug_tuple("Fabric").field(&names).finish()
    }
}
