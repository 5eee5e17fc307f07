//! A registration cache as the rows see it, and pinhold as one.

use anyhow::Result;
use peers::{Idle, Side, Work, opaque};
use pinhold::{Access, Cache, Domain};

use crate::buffers::Span;

#[derive(Clone, Copy)]
pub struct Limits {
    pub regions: usize,
    pub bytes: usize,
}

impl Limits {
    /// At most `regions` regions, and a limit on bytes that is on but never reached.
    pub const fn regions(regions: usize) -> Self {
        Self { regions, bytes: 1 << 36 }
    }
}

pub trait Subject: Sync {
    fn name(&self) -> String;

    /// For each span in turn: gets a registration, reads its key and releases it.
    fn visit(&self, spans: &[Span]);

    /// How often the cache has called its registrar to register.
    fn registrations(&self) -> usize;

    /// The work of visiting `route` round and round.
    fn tour<'a>(&'a self, route: &'a [Span]) -> impl Work + 'a {
        let mut next = 0;
        move |count: usize| {
            let mut left = count;
            while left > 0 {
                let stretch = &route[next..route.len().min(next + left)];
                self.visit(stretch);
                left -= stretch.len();
                next = (next + stretch.len()) % route.len();
            }
            count
        }
    }

    /// A side with a thread for each route.
    fn side<'a>(&'a self, routes: &'a [Vec<Span>]) -> Side<'a> {
        Side::new(self.name(), routes.len(), |thread| self.tour(&routes[thread]))
    }
}

pub struct Pinhold {
    cache: Cache<Idle>,
    registrar: Idle,
}

impl Pinhold {
    pub fn new(limits: Limits) -> Result<Self> {
        let registrar = Idle::default();
        let domain = Domain::builder(registrar.clone()).budget(2 * limits.bytes).build()?;
        let cache = Cache::builder(&domain).max_regions(limits.regions).max_bytes(limits.bytes);
        Ok(Self { cache: cache.build()?, registrar })
    }
}

impl Subject for Pinhold {
    fn name(&self) -> String {
        "pinhold on one thread".into()
    }

    #[inline(never)]
    fn visit(&self, spans: &[Span]) {
        for span in spans {
            let registration = self.cache.get(span.bytes()).expect("the registrar never refuses");
            opaque(*registration.key() as usize);
        }
    }

    fn registrations(&self) -> usize {
        self.registrar.registrations()
    }
}

/// pinhold, asked for keys that let a peer read. UCX's cache knows no such difference.
pub struct Remote(pub Pinhold);

impl Subject for Remote {
    fn name(&self) -> String {
        self.0.name()
    }

    #[inline(never)]
    fn visit(&self, spans: &[Span]) {
        for bytes in spans.iter().map(Span::bytes) {
            let (start, len) = (bytes.as_ptr(), bytes.len());
            // SAFETY: the bytes are never freed, and the registrar has no peers.
            let hold = unsafe { self.0.cache.get_raw(start, len, Access::REMOTE_READ) };
            opaque(*hold.expect("the registrar never refuses").key() as usize);
        }
    }

    fn registrations(&self) -> usize {
        self.0.registrations()
    }
}

/// pinhold, asked for a scatter list at a time. It holds all of a list at once.
pub struct InLists(pub Pinhold);

impl InLists {
    pub const LEN: usize = 64;
}

impl Subject for InLists {
    fn name(&self) -> String {
        self.0.name()
    }

    #[inline(never)]
    fn visit(&self, spans: &[Span]) {
        for list in spans.as_chunks::<{ Self::LEN }>().0 {
            let sources = self.0.cache.get_many(&list.map(|span| span.bytes()));
            for source in sources.expect("the registrar never refuses") {
                opaque(*source.key() as usize);
            }
        }
    }

    fn registrations(&self) -> usize {
        self.0.registrations()
    }

    /// Every list is whole, however few operations the harness asks for.
    fn tour<'a>(&'a self, route: &'a [Span]) -> impl Work + 'a {
        assert!(route.len().is_multiple_of(Self::LEN));
        move |count: usize| {
            let rounds = count.div_ceil(route.len());
            (0..rounds).for_each(|_| self.visit(route));
            rounds * route.len()
        }
    }
}
