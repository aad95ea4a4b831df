//! One endpoint of the model, with the objects and the service thread of its process.

use std::sync::Arc;

use crate::efa::testing::ServiceByHand;
use crate::efa::{Access, Addr, Context, Cq, Mr, Pd, Remote, Sgl};
use crate::error::Result;
use crate::os::Span;
use crate::provider::abi::constants::{
    FI_ADDR_UNSPEC, FI_ATOMIC, FI_COMPLETION, FI_DELIVERY_COMPLETE, FI_READ, FI_RECV, FI_RMA, FI_SEND,
    FI_SUM, FI_TAGGED, FI_UINT64, FI_WAIT_NONE, FI_WRITE,
};
use crate::provider::atomic::{Atomic, Family};
use crate::provider::av::Av;
use crate::provider::aws::Aws;
use crate::provider::completion::{BoundCq, Objects};
use crate::provider::cq::{Completion, Entry, Reader};
use crate::provider::ep::Endpoint;
use crate::provider::info::{Attrs, Flavor};
use crate::provider::request::{AtomicArgs, Form, Rx, Tx};
use crate::provider::wait::WaitObject;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Inject,
    Send,
    /// A send with `FI_DELIVERY_COMPLETE`.
    Deliver,
    Write,
    Read,
    Add,
    FetchAdd,
    Receive,
}

pub struct Node {
    /// `None` once it has been closed.
    pub ep: Option<Endpoint>,
    pub service: ServiceByHand,
    pub addr: Addr,
    /// What peers read and write.
    pub mr: Mr,
    objects: Objects,
    pd: Arc<Pd>,
}

impl Node {
    pub fn open(context: &Arc<Context>, window: Span<'static>) -> Self {
        let (pd, mut objects) = (Pd::alloc(context).unwrap(), Objects::default());
        let queue = Cq::create(context, 1, WaitObject::new(FI_WAIT_NONE).unwrap().notifier).unwrap();
        let mut ep = Endpoint::new(
            &Attrs::new(context, Flavor::Rdm),
            &Aws::new(context, u32::MAX).unwrap(),
            |_, _| {},
        );
        ep.bind_av(objects.avs.insert(Av::default()), 0).unwrap();
        let cq = objects.cqs.insert(BoundCq {
            queue,
            eps: Vec::new(),
            bypass: None,
            err_data: Default::default(),
        });
        ep.bind_cq(0, &mut objects, cq, FI_SEND | FI_RECV).unwrap();
        let service = ServiceByHand::for_next_qp();
        ep.enable(&pd, &mut objects).unwrap();
        let mr = pd.reg_mr(window, window.addr(), Access::all()).unwrap();
        Self { addr: ep.addr().unwrap(), ep: Some(ep), service, mr, objects, pd }
    }

    /// `id` is the context, and a send's tag. An atomic adds `local` to `remote`, and fetches into `local`.
    pub fn post(
        &mut self,
        kind: Kind,
        id: usize,
        dest: Addr,
        local: Span<'static>,
        remote: Remote,
    ) -> Result<()> {
        let (ep, objects, sgl) =
            (self.ep.as_mut().unwrap(), &mut self.objects, Sgl::one(local, Sgl::UNKEYED));
        let dest = objects.avs[0].insert(&self.pd, dest.into())?;
        let form = match kind {
            Kind::Inject => Form::Inject,
            Kind::Deliver => Form::Msg(FI_COMPLETION | FI_DELIVERY_COMPLETE),
            _ => Form::Msg(FI_COMPLETION),
        };
        let tx = |flags| Tx { tag: id as u64, remote, ..Tx::new(flags, form, sgl.clone(), dest, id) };
        let atomic = |family, flags, result: &Sgl| {
            let atomic = Atomic::new(family, FI_SUM, FI_UINT64)?;
            Ok((
                tx(FI_ATOMIC | flags),
                AtomicArgs {
                    atomic,
                    len: 8,
                    buf: 0,
                    compare: Sgl::EMPTY,
                    result: result.clone(),
                    lacks_result_descs: false,
                },
            ))
        };
        match kind {
            Kind::Inject | Kind::Send | Kind::Deliver => ep.send(objects, || Ok(tx(FI_TAGGED | FI_SEND))),
            Kind::Write => ep.rma(objects, || Ok(tx(FI_RMA | FI_WRITE))),
            Kind::Read => ep.rma(objects, || Ok(tx(FI_RMA | FI_READ))),
            Kind::Add => ep.atomic(objects, || atomic(Family::Plain, FI_WRITE, Sgl::NONE)),
            Kind::FetchAdd => ep.atomic(objects, || atomic(Family::Fetch, FI_READ, &sgl)),
            Kind::Receive => ep.recv(objects, || {
                let (kind, sgl) = (FI_TAGGED | FI_RECV, sgl.clone());
                Ok(Rx { kind, form, sgl, src: FI_ADDR_UNSPEC, context: id, tag: 0, ignore: !0 })
            }),
        }
    }

    pub fn cancel(&mut self, id: usize) {
        self.ep.iter_mut().for_each(|ep| ep.cancel(&mut self.objects, id).unwrap());
    }

    /// As a read of its CQ with `room` for so many entries, and then of all that had to be queued.
    pub fn poll(&mut self, room: usize) -> Vec<Entry> {
        let mut array = Array { entries: Vec::new(), room };
        if let Some(ep) = &mut self.ep
            && !(self.objects.cqs[0].queue.is_empty() && ep.try_progress(0, &mut array))
        {
            ep.progress(&mut self.objects);
        }
        array.entries.extend(std::iter::from_fn(|| self.objects.cqs[0].queue.pop_if(|_| true)));
        array.entries
    }
}

struct Array {
    entries: Vec<Entry>,
    room: usize,
}

impl Reader for Array {
    fn has_room(&self) -> bool {
        self.entries.len() < self.room
    }

    fn put(&mut self, completion: Completion) {
        assert!(self.has_room());
        self.entries.push((completion, None));
    }
}
