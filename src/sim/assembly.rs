//! Sends that a link carries in fragments.
//!
//! If a send's start comes first, the program may say where it is to land, and no copy is kept.
//! Otherwise it is gathered, and executed whole. The fragment that completes it gets its verdict.

use rustc_hash::FxHashMap;

use super::piece::{Origin, Piece};
use super::{Landing, Status};
use crate::os::{Span, View};

/// No honest sender has more sends than this under way, or more of their bytes gathered.
const MOST: (usize, usize) = (8192, 32 << 20);

/// The queue pair that sends arrive at.
pub trait Recipient {
    fn send(&mut self, from: &Origin, piece: &Piece, data: View) -> Status;
    /// Asks where a send should land, given its first fragment. `landed` must follow.
    fn landing(&mut self, from: &Origin, piece: &Piece, data: View) -> Option<Landing>;
    fn landed(&mut self, landing: Landing, total: usize, status: Status);
    /// A send that had no landing will never be whole.
    fn broken(&mut self, from: &Origin, piece: &Piece, start: View);
}

struct Assembly {
    total: usize,
    missing: usize,
    landing: Option<Landing>,
    /// Its first fragment, once that has come.
    first: Option<Piece>,
    /// With a landing, only what could not go straight there.
    bytes: Vec<u8>,
}

impl Assembly {
    /// The piece's place in the landing, if it is all in one buffer.
    fn direct(&self, piece: &Piece) -> Option<Span<'static>> {
        let landing = self.landing.as_ref()?;
        landing.sgl.first().get(piece.offset.checked_sub(landing.skip)?, piece.len)
    }
}

impl Landing {
    fn store(&self, offset: usize, data: View) {
        let skipped = self.skip.saturating_sub(offset).min(data.len());
        self.sgl.scatter(offset.saturating_sub(self.skip), data.skip(skipped));
    }
}

/// One stream's unfinished sends, under the numbers that its link gives them.
#[derive(Default)]
pub struct Assemblies {
    by_id: FxHashMap<u32, Assembly>,
    gathered: usize,
}

impl Assemblies {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn has(&self, id: u32) -> bool {
        self.by_id.contains_key(&id)
    }

    #[cfg(any(test, fuzzing))]
    pub fn footprint(&self) -> usize {
        self.by_id.values().map(|assembly| assembly.bytes.len()).sum()
    }

    /// Takes a fragment. Each must come once.
    pub fn add(
        &mut self,
        id: u32,
        from: &Origin,
        piece: &Piece,
        data: View,
        to: &mut impl Recipient,
    ) -> Status {
        if self.by_id.len() >= MOST.0 {
            return self.fail(id, from, Status::BadResponse, to);
        }
        let assembly = self.by_id.entry(id).or_insert_with(|| {
            let landing = if piece.offset == 0 { to.landing(from, piece, data) } else { None };
            Assembly { total: piece.total, missing: piece.total, landing, first: None, bytes: Vec::new() }
        });
        if let Some(landing) = &assembly.landing {
            landing.store(piece.offset, data);
            return self.count(id, from, piece, to);
        }
        match self.room(id, piece) {
            Some(room) => room.write(data),
            None => return self.fail(id, from, Status::BadResponse, to),
        }
        if piece.offset == 0 {
            self.by_id.entry(id).and_modify(|assembly| assembly.first = Some(*piece));
        }
        self.count(id, from, piece, to)
    }

    /// Where a link may put a later fragment itself. It stays put until `filled` or `fail`.
    pub fn room(&mut self, id: u32, piece: &Piece) -> Option<Span<'_>> {
        let assembly = self.by_id.get_mut(&id).filter(|assembly| assembly.total == piece.total)?;
        if let Some(span) = assembly.direct(piece) {
            return Some(span);
        }
        let (bytes, end) = (&mut assembly.bytes, piece.offset + piece.len);
        if let Some(growth @ 1..) = end.checked_sub(bytes.len()) {
            (self.gathered + growth <= MOST.1).then(|| self.gathered += growth)?;
            bytes.reserve_exact(piece.total - bytes.len());
            bytes.resize(end, 0);
        }
        Some((&mut bytes[piece.offset..end]).into())
    }

    pub fn filled(&mut self, id: u32, from: &Origin, piece: &Piece, to: &mut impl Recipient) -> Status {
        if let Some(assembly @ Assembly { landing: Some(landing), bytes, .. }) = self.by_id.get(&id)
            && assembly.direct(piece).is_none()
        {
            landing.store(piece.offset, bytes[piece.offset..][..piece.len].into());
        }
        self.count(id, from, piece, to)
    }

    fn count(&mut self, id: u32, from: &Origin, piece: &Piece, to: &mut impl Recipient) -> Status {
        let fits = |assembly: &&mut Assembly| assembly.total == piece.total && assembly.missing >= piece.len;
        let Some(assembly) = self.by_id.get_mut(&id).filter(fits) else {
            return self.fail(id, from, Status::BadResponse, to);
        };
        assembly.missing -= piece.len;
        match (assembly.missing == 0).then(|| self.remove(id)).flatten() {
            None => Status::Ok,
            Some(Assembly { landing: Some(landing), total, .. }) => {
                to.landed(landing, total, Status::Ok);
                Status::Ok
            }
            Some(Assembly { bytes, total, .. }) if bytes.len() == total => {
                to.send(from, &Piece { offset: 0, len: total, ..*piece }, bytes.as_slice().into())
            }
            Some(_) => Status::BadResponse,
        }
    }

    fn remove(&mut self, id: u32) -> Option<Assembly> {
        self.by_id.remove(&id).inspect(|assembly| self.gathered -= assembly.bytes.len())
    }

    /// Ends a send that cannot be finished, and gives `verdict` back.
    #[cold]
    pub fn fail(&mut self, id: u32, from: &Origin, verdict: Status, to: &mut impl Recipient) -> Status {
        match self.remove(id) {
            Some(Assembly { landing: Some(landing), total, .. }) => {
                to.landed(landing, total, Status::RemoteAbort)
            }
            Some(Assembly { first: Some(first), bytes, .. }) => {
                to.broken(from, &first, bytes[..first.len].into())
            }
            _ => {}
        }
        verdict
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
    use super::super::piece::PieceFlags;
    use super::super::{Addr, QpType, Sgl, limits};
    use super::*;

    /// Lands every send that it may, in no buffer, and notes how each ends.
    #[derive(Default)]
    struct Endings(Vec<Status>);

    impl Recipient for Endings {
        fn send(&mut self, _: &Origin, _: &Piece, _: View) -> Status {
            Status::Rnr
        }

        fn landing(&mut self, _: &Origin, _: &Piece, _: View) -> Option<Landing> {
            Some(Landing { id: 0, skip: 0, sgl: Sgl::EMPTY })
        }

        fn landed(&mut self, _: Landing, _: usize, status: Status) {
            self.0.push(status);
        }

        fn broken(&mut self, _: &Origin, _: &Piece, _: View) {}
    }

    fn add(
        sends: &mut Assemblies,
        to: &mut Endings,
        id: u32,
        (offset, len, total): (usize, usize, usize),
    ) -> Status {
        let from = Origin { stream: 0, src: Addr::default(), kind: QpType::Srd, dest_qkey: 0, gone: false };
        let piece = Piece { offset, total, ..Piece::send(PieceFlags::empty(), 0, len) };
        sends.add(id, &from, &piece, vec![0; len].as_slice().into(), to)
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
    fn a_send_whose_start_comes_late_is_gathered_and_gets_its_verdict_last() {
        let (mut sends, mut to) = Default::default();
        assert_eq!(add(&mut sends, &mut to, 1, (10, 10, 20)), Status::Ok);
        assert_eq!(add(&mut sends, &mut to, 1, (0, 10, 20)), Status::Rnr);
        assert!(sends.is_empty() && sends.gathered == 0 && to.0.is_empty());
    }

    #[test]
    fn sends_that_never_finish_take_bounded_memory() {
        for offset in [0, limits::MAX_TRAIN - 1] {
            let (mut sends, mut to) = Default::default();
            let verdicts = Vec::from_iter(
                (0..10_000).map(|id| add(&mut sends, &mut to, id, (offset, 1, limits::MAX_TRAIN))),
            );
            assert_eq!(verdicts.last(), Some(&Status::BadResponse));
            assert!(sends.by_id.len() <= MOST.0 && sends.footprint() <= MOST.1);
        }
    }
}
