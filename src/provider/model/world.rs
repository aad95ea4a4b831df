//! The model's processes and hosts, and the steps that a seed chooses among.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use super::network::{Network, first_port};
use super::node::{Kind, Node};
use super::verdict::{History, Operation, pattern};
use crate::efa::testing::Host;
use crate::efa::{Context, Remote};
use crate::os::Span;
use crate::os::clock::{self, simulated};
use crate::provider::ep::Endpoint;
use crate::settings::{Secret, Settings};

pub const TIMEOUT: Duration = Duration::from_millis(400);
const PROCESSES: usize = 3;
const LENGTHS: [usize; 5] = [8, 8, 3000, 20_000, 70_000];
const WINDOW: usize = 8 << 20;

struct Dice(SplitMix64);

impl Dice {
    fn below(&mut self, count: usize) -> usize {
        (self.0.next_u64() % count as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn time(&mut self, most: Duration) -> Duration {
        most * self.below(100) as u32 / 100
    }
}

struct Process {
    context: Arc<Context>,
    host: usize,
    /// Its newest endpoint.
    node: usize,
    /// Its program makes no call until the first, and not even its service thread runs until the second.
    away_until: Instant,
    stopped_until: Instant,
}

pub struct World {
    pub history: History,
    dice: Dice,
    /// Whether trouble may outlast the timeout. If not, only a close may fail anything.
    is_harsh: bool,
    /// Short spells of trouble must not add up to a long one.
    calm_until: Instant,
    loss_percent: usize,
    /// Until when packets are lost from one host to another.
    cut_until: [[Instant; PROCESSES]; PROCESSES],
    processes: Vec<Process>,
    nodes: Vec<Node>,
    network: Network,
    window: Span<'static>,
    /// What is left of the window, and of the memory for local buffers.
    unused: [Span<'static>; 2],
    _hosts: Vec<Host>,
}

impl World {
    pub fn new(seed: u64, memory: Span<'static>) -> Self {
        let (mut dice, now) = (Dice(SplitMix64::seed_from_u64(seed)), clock::now());
        let (is_harsh, places) = (dice.below(3) > 0, dice.pick(&[[0, 0, 0], [0, 0, 1], [0, 1, 2]]));
        let hosts = Vec::from_iter((0..=places[2]).map(|_| Host::new()));
        let processes = Vec::from_iter(places.into_iter().enumerate().map(|(node, host)| {
            let (after, lasting) = (dice.below(1500), dice.below(if is_harsh { 1500 } else { 60 }));
            let outage = format!("port=down,after={after}ms,for={}ms", lasting + 1);
            let settings = Settings {
                iface: Some("lo".into()),
                port: first_port(host),
                key: Some(Secret("none".into())),
                timeout: TIMEOUT,
                cma: dice.below(4) > 0,
                faults: dice.pick(&["", "", "", "chaos", "delay=2ms", &outage, &outage]).into(),
                seed: Some(seed),
                ..Settings::default()
            };
            Process { context: hosts[host].open(&settings), host, node, away_until: now, stopped_until: now }
        }));
        let ip =
            |host| processes.iter().find(|process| process.host == host).unwrap().context.gid().ip().unwrap();
        let window = memory.slice(0, WINDOW);
        Self {
            history: History { is_closed: vec![false; PROCESSES], ..History::default() },
            is_harsh,
            calm_until: now,
            loss_percent: dice.pick(&[0, 2, 10]),
            dice,
            cut_until: [[now; PROCESSES]; PROCESSES],
            nodes: Vec::from_iter(processes.iter().map(|process| Node::open(&process.context, window))),
            network: Network::new(&Vec::from_iter((0..hosts.len()).map(ip))),
            processes,
            window,
            unused: [window, memory.skip(WINDOW)],
            _hosts: hosts,
        }
    }

    /// Gives a process and its endpoint, if the step is to close that. `reopen` must follow.
    pub fn step(&mut self) -> Option<(usize, Endpoint)> {
        let (now, process) = (clock::now(), self.dice.below(PROCESSES));
        let Process { node, host, away_until, stopped_until, .. } = self.processes[process];
        let (is_awake, may_trouble) =
            (away_until.max(stopped_until) <= now, self.is_harsh || self.calm_until <= now);
        match self.dice.below(100) {
            0..25 if is_awake => {
                use Kind::{Add, Deliver, FetchAdd, Inject, Read, Send, Write};
                let kind = self.dice.pick(&[Inject, Send, Send, Deliver, Write, Read, Add, FetchAdd]);
                // Now and then, a peer that has gone.
                let newest = self.processes[self.dice.below(PROCESSES)].node;
                let to = if self.dice.below(20) > 0 { newest } else { self.dice.below(self.nodes.len()) };
                self.post(kind, node, to);
            }
            25..37 if is_awake => self.post(Kind::Receive, node, node),
            37..55 if is_awake => self.poll(node),
            55..65 if stopped_until <= now => self.nodes[node].service.run(),
            65..80 => self.relay(),
            80..94 => {
                let most = self.dice.pick(&[TIMEOUT / 1000, TIMEOUT / 100, TIMEOUT / 10, TIMEOUT / 2]);
                let time = self.dice.time(most);
                self.run_for(time);
            }
            94 => self.processes[process].away_until = now + self.dice.time(3 * TIMEOUT),
            95..99 if may_trouble => {
                let until = now + self.dice.time(if self.is_harsh { 3 * TIMEOUT } else { TIMEOUT / 4 });
                self.calm_until = until + TIMEOUT;
                match (self.dice.below(3), self.dice.below(PROCESSES)) {
                    (0, _) => self.processes[process].stopped_until = until,
                    (1, other) => self.cut_until[host][other] = until,
                    (_, other) => (self.cut_until[host][other], self.cut_until[other][host]) = (until, until),
                }
            }
            99 if is_awake => {
                self.history.is_closed[node] = true;
                return Some((process, self.nodes[node].ep.take().unwrap()));
            }
            _ => {}
        }
        None
    }

    pub fn reopen(&mut self, process: usize) {
        let process = &mut self.processes[process];
        process.node = self.nodes.len();
        self.nodes.push(Node::open(&process.context, self.window));
        self.history.is_closed.push(false);
    }

    fn post(&mut self, kind: Kind, from: usize, to: usize) {
        let (id, len) = match (self.history.operations.len() + 1, kind) {
            (id, Kind::Receive) => (id, LENGTHS[LENGTHS.len() - 1]),
            (id, Kind::Add | Kind::FetchAdd) => (id, 8),
            (id, Kind::Inject) => (id, self.dice.pick(&LENGTHS[..3])),
            (id, _) => (id, self.dice.pick(&LENGTHS)),
        };
        let mut take = |which: usize, len: usize| {
            let span = self.unused[which].slice(0, len);
            self.unused[which] = self.unused[which].skip(len);
            span.write(vec![0; len].as_slice().into());
            span
        };
        let is_message = matches!(kind, Kind::Receive | Kind::Inject | Kind::Send | Kind::Deliver);
        let (remote, local) = (take(0, if is_message { 0 } else { len }), take(1, len));
        match kind {
            Kind::Receive => {}
            Kind::Add | Kind::FetchAdd => local.put(0, 1u64),
            Kind::Read => remote.write(pattern(id, len).as_slice().into()),
            _ => local.write(pattern(id, len).as_slice().into()),
        }
        let (dest, at) = (self.nodes[to].addr, Remote { addr: remote.addr(), rkey: self.nodes[to].mr.key() });
        match self.nodes[from].post(kind, id, dest, local, at) {
            Ok(()) => {
                let (ends, is_undisturbed) = (Vec::new(), !self.is_harsh);
                self.history.operations.push(Operation {
                    kind,
                    from,
                    to,
                    local,
                    remote,
                    ends,
                    is_undisturbed,
                })
            }
            Err(error) => assert_eq!(error.errno, libc::EAGAIN, "{error}"),
        }
    }

    fn poll(&mut self, node: usize) {
        for entry in self.nodes[node].poll(self.dice.pick(&[0, 1, 2, 16])) {
            // An inject's failure has no context.
            let index = entry.0.entry.op_context.checked_sub(1);
            index.inspect(|index| self.history.operations[*index].ends.push(entry.clone()));
        }
    }

    fn relay(&mut self) {
        let Self { network, dice, cut_until, loss_percent, .. } = self;
        network.relay(|from, to| cut_until[from][to] <= clock::now() && dice.below(100) >= *loss_percent);
    }

    /// Lets every process run that can.
    pub fn run_for(&mut self, time: Duration) {
        let end = clock::now() + time;
        while clock::now() < end {
            let now = end.min(clock::now() + TIMEOUT / 100);
            simulated::NOW.set(Some(now));
            for process in 0..PROCESSES {
                let Process { node, away_until, stopped_until, .. } = self.processes[process];
                self.relay();
                if stopped_until <= now {
                    self.nodes[node].service.run();
                }
                if away_until.max(stopped_until) <= now {
                    self.poll(node);
                }
            }
        }
    }

    /// Ends all trouble, and gives every message a receive.
    pub fn heal(&mut self) {
        let now = clock::now();
        (self.cut_until, self.loss_percent, self.is_harsh) = ([[now; PROCESSES]; PROCESSES], 0, false);
        for process in 0..PROCESSES {
            let Process { node, away_until, stopped_until, context, .. } = &mut self.processes[process];
            (*away_until, *stopped_until) = (now, now);
            let (node, context) = (*node, context.clone());
            while context.condition().port_down {
                self.run_for(TIMEOUT / 10);
            }
            let to_it = self.history.operations.iter().filter(|op| op.to == node);
            let unmatched = to_it.map(|op| match op.kind {
                Kind::Inject | Kind::Send | Kind::Deliver => 1,
                Kind::Receive => -1,
                _ => 0,
            });
            (0..unmatched.sum::<isize>() + PROCESSES as isize)
                .for_each(|_| self.post(Kind::Receive, node, node));
        }
    }

    /// Whatever went before, each endpoint can reach each again.
    pub fn greet_all(&mut self) {
        let nodes = Vec::from_iter(self.processes.iter().map(|process| process.node));
        for (from, to) in nodes.iter().flat_map(|from| nodes.iter().map(move |to| (*from, *to))) {
            self.post(Kind::Deliver, from, to);
        }
        self.run_for(TIMEOUT);
    }

    /// Takes back the receives that no message has met.
    pub fn finish(&mut self) {
        for (id, op) in (1..).zip(&self.history.operations).filter(|(_, op)| op.kind == Kind::Receive) {
            self.nodes[op.from].cancel(id);
        }
        (0..self.nodes.len()).for_each(|node| self.poll(node));
    }
}
