//! Putting large sends together from their fragments.
//!
//! If a send's start comes first, the program may say where it is to go, and no copy is kept.
//! Otherwise it is gathered, and executed whole. The fragment that completes it gets the status of the whole.

use rustc_hash::FxHashMap;

use super::fragment::{Fragment, Origin};
use super::interface::Recipient;
use crate::os::{Buffer, Span, View};
use crate::sim::work::{Placement, Status};

/// No honest sender has more sends than this under way, or more of their bytes gathered.
const MOST: (usize, usize) = (8192, 32 << 20);

/// A send of which some fragments have come.
struct Partial {
    total: usize,
    missing: usize,
    placement: Option<Placement>,
    /// Its first fragment, once that has come.
    first: Option<Fragment>,
    /// Room for all of it, or for none until a fragment cannot go straight to a placement.
    bytes: Buffer,
}

impl Partial {
    /// The memory for a fragment within the placement, if it is all in one buffer.
    fn direct(&self, fragment: &Fragment) -> Option<Span<'static>> {
        let placement = self.placement.as_ref()?;
        placement.sgl.first().get(fragment.offset.checked_sub(placement.skip)?, fragment.len)
    }
}

fn store(placement: &Placement, offset: usize, data: View) {
    let skipped = placement.skip.saturating_sub(offset).min(data.len());
    placement.sgl.scatter(offset.saturating_sub(placement.skip), data.skip(skipped));
}

/// One stream's unfinished sends, under the numbers that its link gives them.
#[derive(Default)]
pub struct Reassembly {
    by_id: FxHashMap<u32, Partial>,
    gathered: usize,
}

impl Reassembly {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn has(&self, id: u32) -> bool {
        self.by_id.contains_key(&id)
    }

    #[cfg(any(test, fuzzing))]
    pub fn footprint(&self) -> usize {
        self.by_id.values().map(|partial| partial.bytes.span().len()).sum()
    }

    /// Takes a fragment. Each must come once.
    pub fn add(
        &mut self,
        id: u32,
        from: &Origin,
        fragment: &Fragment,
        data: View,
        to: &mut impl Recipient,
    ) -> Status {
        if self.by_id.len() >= MOST.0 {
            return self.fail(id, from, Status::BadResponse, to);
        }
        let partial = self.by_id.entry(id).or_insert_with(|| {
            let placement = if fragment.offset == 0 { to.place_send(from, fragment, data) } else { None };
            Partial {
                total: fragment.total,
                missing: fragment.total,
                placement,
                first: None,
                bytes: Buffer::default(),
            }
        });
        if let Some(placement) = &partial.placement {
            store(placement, fragment.offset, data);
            return self.count(id, from, fragment, to);
        }
        match self.room(id, fragment) {
            Some(room) => room.write(data),
            None => return self.fail(id, from, Status::BadResponse, to),
        }
        if fragment.offset == 0 {
            self.by_id.entry(id).and_modify(|partial| partial.first = Some(*fragment));
        }
        self.count(id, from, fragment, to)
    }

    /// Where a link may put a later fragment itself. It stays put until `filled` or `fail`.
    pub fn room(&mut self, id: u32, fragment: &Fragment) -> Option<Span<'_>> {
        let partial = self.by_id.get_mut(&id).filter(|partial| partial.total == fragment.total)?;
        if let Some(span) = partial.direct(fragment) {
            return Some(span);
        }
        if partial.bytes.span().is_empty() {
            (self.gathered + partial.total <= MOST.1).then(|| self.gathered += partial.total)?;
            partial.bytes = Buffer::new(partial.total);
        }
        partial.bytes.span().get(fragment.offset, fragment.len)
    }

    pub fn filled(&mut self, id: u32, from: &Origin, fragment: &Fragment, to: &mut impl Recipient) -> Status {
        if let Some(partial @ Partial { placement: Some(placement), bytes, .. }) = self.by_id.get(&id)
            && partial.direct(fragment).is_none()
        {
            store(placement, fragment.offset, bytes.span().view().slice(fragment.offset, fragment.len));
        }
        self.count(id, from, fragment, to)
    }

    fn count(&mut self, id: u32, from: &Origin, fragment: &Fragment, to: &mut impl Recipient) -> Status {
        let fits =
            |partial: &&mut Partial| partial.total == fragment.total && partial.missing >= fragment.len;
        let Some(partial) = self.by_id.get_mut(&id).filter(fits) else {
            return self.fail(id, from, Status::BadResponse, to);
        };
        partial.missing -= fragment.len;
        match (partial.missing == 0).then(|| self.remove(id)).flatten() {
            None => Status::Ok,
            Some(Partial { placement: Some(placement), total, .. }) => {
                to.placed(placement, total, Status::Ok);
                Status::Ok
            }
            Some(Partial { bytes, total, .. }) if bytes.span().len() == total => {
                to.send(from, &Fragment { offset: 0, len: total, ..*fragment }, bytes.span().view())
            }
            Some(_) => Status::BadResponse,
        }
    }

    fn remove(&mut self, id: u32) -> Option<Partial> {
        self.by_id.remove(&id).inspect(|partial| self.gathered -= partial.bytes.span().len())
    }

    /// Ends a send that cannot be finished, and gives `status` back.
    #[cold]
    pub fn fail(&mut self, id: u32, from: &Origin, status: Status, to: &mut impl Recipient) -> Status {
        match self.remove(id) {
            Some(Partial { placement: Some(placement), total, .. }) => {
                to.placed(placement, total, Status::RemoteAbort)
            }
            Some(Partial { first: Some(first), bytes, .. }) => {
                to.aborted(from, &first, bytes.span().view().slice(0, first.len))
            }
            _ => {}
        }
        status
    }

    /// Ends the sends of which no more will come.
    pub fn abandon(&mut self, from: &Origin, is_over: impl Fn(u32) -> bool, to: &mut impl Recipient) {
        let mut over: Vec<_> = self.by_id.keys().copied().filter(|id| is_over(*id)).collect();
        over.sort_unstable();
        for id in over {
            self.fail(id, from, Status::RemoteAbort, to);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Fragment, MOST, Origin, Placement, Reassembly, Recipient, Status, View};
    use crate::sim::link::fragment::FragmentFlags;
    use crate::sim::work::{Addr, MAX_LARGE_SEND, QpType, Sgl};

    /// Gives every large send an empty placement, and notes how each ends.
    #[derive(Default)]
    struct Endings(Vec<Status>);

    impl Recipient for Endings {
        fn send(&mut self, _: &Origin, _: &Fragment, _: View) -> Status {
            Status::Rnr
        }

        fn place_send(&mut self, _: &Origin, _: &Fragment, _: View) -> Option<Placement> {
            Some(Placement { id: 0, skip: 0, sgl: Sgl::EMPTY })
        }

        fn placed(&mut self, _: Placement, _: usize, status: Status) {
            self.0.push(status);
        }

        fn aborted(&mut self, _: &Origin, _: &Fragment, _: View) {}
    }

    fn add(
        sends: &mut Reassembly,
        to: &mut Endings,
        id: u32,
        (offset, len, total): (usize, usize, usize),
    ) -> Status {
        let from = Origin {
            stream: 0,
            src: Addr::default(),
            kind: QpType::Srd,
            dest_qkey: 0,
            gone: false,
            is_closing: false,
        };
        let fragment = Fragment { offset, total, ..Fragment::send(FragmentFlags::empty(), 0, len) };
        sends.add(id, &from, &fragment, vec![0; len].as_slice().into(), to)
    }

    #[test]
    fn fragments_that_disagree_give_the_landing_back() {
        for second in [(10, 10, 21), (5, 15, 20)] {
            let (mut sends, mut to) = Default::default();
            assert_eq!(add(&mut sends, &mut to, 1, (0, 10, 20)), Status::Ok);
            assert_eq!(add(&mut sends, &mut to, 1, second), Status::BadResponse);
            assert!(sends.is_empty() && to.0 == [Status::RemoteAbort]);
        }
    }

    #[test]
    fn a_send_whose_start_comes_late_is_gathered_and_gets_its_status_last() {
        let (mut sends, mut to) = Default::default();
        assert_eq!(add(&mut sends, &mut to, 1, (10, 10, 20)), Status::Ok);
        assert_eq!(add(&mut sends, &mut to, 1, (0, 10, 20)), Status::Rnr);
        assert!(sends.is_empty() && sends.gathered == 0 && to.0.is_empty());
    }

    #[test]
    fn sends_that_never_finish_take_bounded_memory() {
        for offset in [0, MAX_LARGE_SEND - 1] {
            let (mut sends, mut to) = Default::default();
            let statuses = Vec::from_iter(
                (0..10_000).map(|id| add(&mut sends, &mut to, id, (offset, 1, MAX_LARGE_SEND))),
            );
            assert_eq!(statuses.last(), Some(&Status::BadResponse));
            assert!(sends.by_id.len() <= MOST.0 && sends.footprint() <= MOST.1);
        }
    }
}
