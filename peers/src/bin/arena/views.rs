//! What calls cost beside very many views, and after those have gone, against beside a few.
//!
//! Scans are rare and long, and the median of short windows would leave them out. So these rows
//! take the mean over long turns.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use peers::{Figure, Rows};
use pinhold::{Arena, View};

use crate::MIB;

/// More than a thread's lane takes, so that both sides use the spare table.
const FEW: usize = 128;
/// How many of the views are dropped and taken again. They lie evenly all over the table.
const CHURNED: usize = 64;
const KEYS: usize = 1000;
const TURNS: usize = 5;
const TURN: Duration = Duration::from_millis(100);

type Operation = fn(&mut Crowd);

pub fn add(rows: &Rows) {
    let row = |name: &str, many: usize, is_past: bool, operation: Operation| {
        rows.add(&format!("views/{name}/{many}"), || cost(many, is_past, operation));
    };
    // The first is the default for 1 GiB.
    for many in [1 << 19, 10 << 19] {
        row("get", many, false, |crowd| crowd.churn(1));
        row("get-what-others-drop", many, false, |crowd| crowd.churn(2));
        row("refusal", many, false, |crowd| assert!(crowd.clients[0].get(key(0)).is_err()));
        row("put", many, false, Crowd::put);
        row("frozen", many, false, Crowd::freeze);
        row("past/get", many, true, |crowd| crowd.churn(1));
        row("past/put", many, true, Crowd::put);
        row("past/frozen", many, true, Crowd::freeze);
    }
    // This is about the longest scan that the drop of a frozen block's view makes.
    row("frozen", 16_000, false, Crowd::freeze);
}

fn key(number: usize) -> [u8; 8] {
    (number % KEYS).to_le_bytes()
}

/// An arena with two clients that have taken all its views.
struct Crowd {
    clients: [Arena; 2],
    /// The first are those of the lanes, and the rest are in the order of the spare table.
    views: Vec<Option<View>>,
    turn: usize,
}

impl Crowd {
    const IN_LANES: usize = 32;

    fn new(max_views: usize) -> Result<Self> {
        let arena = Arena::anonymous().size(256 * MIB).max_views(max_views).create()?;
        (0..KEYS).try_for_each(|number| arena.put(key(number), [7; 100]))?;
        let clients = [Arena::from_fd(&arena)?, arena];
        let get = |number| clients[usize::from(number < 16)].get(key(number)).ok();
        let views = Vec::from_iter((0..).map_while(get));
        ensure!(views.len() == Self::IN_LANES + max_views, "{} views were given", views.len());
        Ok(Self { clients, views, turn: 0 })
    }

    /// Drops a view and gets another. With two clients, each gets what the other has dropped.
    fn churn(&mut self, clients: usize) {
        let stride = (self.views.len() - Self::IN_LANES) / CHURNED;
        // The factor is odd, so each view has its turn.
        let view = &mut self.views[Self::IN_LANES + self.turn * 27 % CHURNED * stride];
        *view = None;
        let client = &self.clients[(self.turn / CHURNED) & (clients - 1)];
        *view = client.get(key(0)).expect("a view is free");
        self.turn += 1;
    }

    fn put(&mut self) {
        self.clients[0].put("replaced", [7; 100]).expect("there is room");
    }

    fn freeze(&mut self) {
        let view = &mut self.views[Self::IN_LANES];
        *view = None;
        let block = self.clients[0].alloc(100).expect("there is room");
        *view = Some(block.freeze().expect("a view is free"));
    }
}

fn cost(many: usize, is_past: bool, operation: Operation) -> Result<Figure> {
    let mut sides = [Crowd::new(many)?, Crowd::new(FEW)?].map(|crowd| (crowd, Duration::ZERO, 0));
    if is_past {
        sides[0].0.views.truncate(Crowd::IN_LANES + FEW);
    }
    for turn in 0..2 * TURNS {
        let ((crowd, time, count), start) = (&mut sides[turn % 2], Instant::now());
        while start.elapsed() < TURN {
            (0..256).for_each(|_| operation(crowd));
            *count += 256;
        }
        *time += start.elapsed();
    }
    let [ours, theirs] = sides.map(|(_, time, count)| time.as_nanos() as f64 / count as f64);
    Ok(Figure::ratio(ours, "128 views", theirs, "ns").at_most(3.0))
}
