//! Sealing packets with AES-GCM, and detecting replays.
//!
//! No nonce is used twice under one key: each direction of a flow has its own key, from random
//! salts of both ends, and counts its packets; a packet outside a flow has a key to itself.

use std::collections::VecDeque;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf;
use ring::rand::SystemRandom;
use rustc_hash::FxHashSet;
use zerocopy::FromBytes;

use super::wire::{Header, Salt, TAG_SIZE, VERSION, packet};
use crate::os::valgrind;

pub fn random_salt() -> Salt {
    crate::os::sys::uncancellable(|| ring::rand::generate(&SystemRandom::new()))
        .expect("the kernel gives random bytes")
        .expose()
}

/// The secret that the hosts of a job share. With `None`, packets go in clear text.
#[derive(Clone)]
pub struct Secret(Option<hkdf::Prk>);

pub struct Key(Option<LessSafeKey>);

/// Why a packet was dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reject {
    Malformed,
    Version(u8),
    /// It is sealed and we are not, or the reverse, or under another key.
    Key,
    /// It came before, or belongs to a flow that is no more.
    Stale,
}

impl Secret {
    pub const NONE: Self = Self(None);

    pub fn new(bytes: &[u8]) -> Self {
        Self(Some(hkdf::Salt::new(hkdf::HKDF_SHA256, b"softefa").extract(bytes)))
    }

    /// Derives the key for packets of one kind.
    pub fn key(&self, kind: u8, salts: [&[u8]; 2]) -> Key {
        let info = [&[VERSION, kind], salts[0], salts[1]];
        Key(self.0.as_ref().map(|secret| {
            let key = secret.expand(&info, &AES_128_GCM).expect("one key is within HKDF's limit");
            LessSafeKey::new(UnboundKey::from(key))
        }))
    }

    /// The checks that need no key. The kind comes back without its `SEALED` bit.
    pub fn header(&self, packet: &[u8]) -> Result<Header, Reject> {
        let (header, _) = Header::read_from_prefix(packet).map_err(|_| Reject::Malformed)?;
        let kind = header.kind & !packet::SEALED;
        match () {
            () if header.version != VERSION => Err(Reject::Version(header.version)),
            () if !(packet::DATA..=packet::ANSWER).contains(&kind) => Err(Reject::Malformed),
            () if (kind != header.kind) != self.0.is_some() => Err(Reject::Key),
            () => Ok(Header { kind, ..header }),
        }
    }

    /// Opens a packet that belongs to no session, such as a handshake, and gives its salt and its body.
    pub fn open_lone<T: FromBytes>(&self, kind: u8, packet: &mut [u8]) -> Result<(Salt, T), Reject> {
        let (salt, _) =
            Salt::read_from_prefix(&packet[size_of::<Header>()..]).map_err(|_| Reject::Malformed)?;
        let body = self.key(kind, [&salt, &[]]).open(0, packet, size_of::<(Header, Salt)>())?;
        Ok((salt, T::read_from_bytes(body).map_err(|_| Reject::Malformed)?))
    }
}

fn nonce(pn: u64) -> Nonce {
    let [nonce @ .., _, _, _, _] = u128::from(pn).to_le_bytes();
    Nonce::assume_unique_for_key(nonce)
}

impl Key {
    pub fn tag_size(&self) -> usize {
        if self.0.is_some() { TAG_SIZE } else { 0 }
    }

    /// `packet` ends in room for the tag. Its first `clear` bytes stay readable.
    #[inline(always)]
    pub fn seal(&self, pn: u64, packet: &mut [u8], clear: usize) {
        self.0.as_ref().inspect(|key| Self::encrypt(key, pn, packet, clear));
        valgrind::mark_defined((&*packet).into());
    }

    fn encrypt(key: &LessSafeKey, pn: u64, packet: &mut [u8], clear: usize) {
        packet[std::mem::offset_of!(Header, kind)] |= packet::SEALED;
        let (head, rest) = packet.split_at_mut(clear);
        let (body, tag) = rest.split_at_mut(rest.len() - TAG_SIZE);
        let made = key.seal_in_place_separate_tag(nonce(pn), Aad::from(head), body);
        tag.copy_from_slice(made.expect("a packet is within AES-GCM's limit").as_ref());
    }

    #[inline(always)]
    pub fn open<'a>(&self, pn: u64, packet: &'a mut [u8], clear: usize) -> Result<&'a [u8], Reject> {
        let (head, rest) = packet.split_at_mut_checked(clear).ok_or(Reject::Malformed)?;
        match &self.0 {
            Some(key) => Self::decrypt(key, pn, head, rest),
            None => Ok(rest),
        }
    }

    #[inline(never)]
    fn decrypt<'a>(key: &LessSafeKey, pn: u64, head: &[u8], rest: &'a mut [u8]) -> Result<&'a [u8], Reject> {
        // Valgrind takes what ring's assembly computes for uninitialised.
        let body = valgrind::quietly(|| {
            let body = key.open_in_place(nonce(pn), Aad::from(head), rest).ok()?;
            valgrind::mark_defined((&*body).into());
            Some(&*body)
        });
        body.ok_or(Reject::Key)
    }
}

/// The packet numbers that have arrived in one direction of a flow. One that is overtaken by a
/// thousand others counts as seen, and its frames come again.
#[derive(Default)]
pub struct Seen {
    pub newest: u64,
    bits: [u64; 17],
}

impl Seen {
    const WORDS: u64 = 17;

    pub fn has(&self, pn: u64) -> bool {
        pn <= self.newest
            && (self.newest / 64 - pn / 64 >= Self::WORDS
                || self.bits[(pn / 64 % Self::WORDS) as usize] >> (pn % 64) & 1 != 0)
    }

    pub fn add(&mut self, pn: u64) {
        for word in (self.newest / 64 + 1..=pn / 64).take(Self::WORDS as usize) {
            self.bits[(word % Self::WORDS) as usize] = 0;
        }
        self.newest = self.newest.max(pn);
        self.bits[(pn / 64 % Self::WORDS) as usize] |= 1 << (pn % 64);
    }
}

/// The salts of the latest packets that belonged to no session, by which their replays are known.
#[derive(Default)]
pub struct SeenSalts {
    order: VecDeque<Salt>,
    set: FxHashSet<Salt>,
}

impl SeenSalts {
    const MOST: usize = 1 << 14;

    pub fn add(&mut self, salt: Salt) -> Result<(), Reject> {
        if self.set.contains(&salt) {
            return Err(Reject::Stale);
        }
        if self.order.len() == Self::MOST {
            self.order.pop_front().map(|oldest| self.set.remove(&oldest));
        }
        self.set.insert(salt);
        self.order.push_back(salt);
        Ok(())
    }
}
