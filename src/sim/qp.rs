//! The program's handle on a queue pair, which it shares with the service thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use super::counters::Admin;
use super::service::{self, Client, Service, attention};
use super::*;
use crate::error::Result;
use crate::os::biased::{Guard, Owner};

#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    pub kind: QpType,
    /// Sends are lent to the poll in place, and need no posted receive.
    pub lends: bool,
    /// Writes with immediate data use up no receive.
    pub unsolicited_writes: bool,
}

/// Told, on the service thread, that events wait for a program that is not polling.
pub trait Listener: Send + Sync {
    /// It may take them, or leave them for the next poll.
    fn notify(&self, events: &mut Events);
}

pub struct Qp {
    engine: Owner<Engine>,
    attention: Arc<AtomicU8>,
    listener: Arc<dyn Listener>,
    service: Arc<Service>,
    client: usize,
}

impl Qp {
    pub fn create(
        device: &Arc<Device>,
        pd: &Arc<Pd>,
        config: QpConfig,
        listener: Arc<dyn Listener>,
    ) -> Result<Self> {
        device.command(Admin::CreateQpErr, || {
            let held = device.own_qps.lock().len();
            device.check_allowance(held, device.plan().faults.max_qp, "queue pairs")?;
            let service = Service::get()?;
            let engine = Engine::new(device, pd, config)?;
            let poller = engine.poller();
            let (engine, guest) = Owner::new(engine);
            let attention = Arc::new(AtomicU8::new(0));
            let client = service.add(Client::new(guest, attention.clone(), listener.clone(), poller))?;
            Ok(Self { engine, attention, listener, service, client })
        })
    }

    /// Takes the engine back from the service thread, if it had it.
    #[inline(always)]
    pub fn engine(&mut self) -> Guard<'_, Engine> {
        self.engine.lock(|engine| resume(engine, &self.attention, &self.service))
    }

    /// `None` if the service thread has it.
    #[inline(always)]
    pub fn engine_at_hand(&mut self) -> Option<Guard<'_, Engine>> {
        self.engine.try_lock()
    }

    /// Runs the engine once. True if anything happened.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut engine = self.engine.lock(|engine| resume(engine, &self.attention, &self.service));
        let swept = self.attention.load(Ordering::Relaxed) != 0 && {
            service::take_attention(&self.attention, &mut engine);
            engine.sweep(Some(sink))
        };
        engine.poll(sink) | swept
    }

    /// Hands over to the service thread at once, for a program that is about to block. The
    /// listener hears of what is waiting already, and of what comes later.
    pub fn park(&mut self) {
        let mut engine = self.engine.lock(|engine| resume(engine, &self.attention, &self.service));
        engine.note_waiting();
        if engine.is_sated() {
            // The service thread would refuse every send, even the one that the program waits for.
            return self.listener.notify(engine.events());
        }
        let unfinished = service::serve(&mut engine, &self.attention, &*self.listener).is_some();
        engine.lend();
        if unfinished {
            self.attention.fetch_or(attention::SWEEP, Ordering::SeqCst);
            self.service.wake();
        }
    }

    /// Gives peers a bounded time to take what was posted, serving them meanwhile.
    pub fn linger(&mut self) {
        self.engine().set_sated(false);
        service::linger(|| {
            self.park();
            self.engine().delivering()
        });
    }
}

#[cold]
fn resume(engine: &mut Engine, attention: &AtomicU8, service: &Service) {
    engine.doze(false);
    engine.follow_faults();
    // The sweep lets a program that polls seldom see all its lanes each time.
    attention.fetch_or(attention::SWEEP, Ordering::SeqCst);
    attention.fetch_and(!attention::UNANSWERED, Ordering::SeqCst);
    service.keep_ticking();
}

impl Drop for Qp {
    /// Returns only when no peer can touch our buffers any more.
    fn drop(&mut self) {
        self.service.remove(self.client);
        let mut engine = self.engine.lock(|_| ());
        engine.flush();
        if !engine.is_flushed() {
            service::outwait_peers(|| {
                engine.serve_sockets();
                engine.flush();
                engine.is_flushed()
            });
        }
    }
}
