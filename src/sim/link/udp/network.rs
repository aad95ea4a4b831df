//! A process's address, ports and secret on the network, from its settings.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsFd;
use std::time::{Duration, Instant, SystemTime};

use zerocopy::IntoBytes;

use super::outbox::{Outbox, Run, Wire};
use super::seal::{Secret, random_salt};
use super::wire::{MAD_SIZE, Management, packet};
use crate::error::{Context, Result};
use crate::os::signal::wait_readable;
use crate::os::udp;
use crate::settings::Settings;
use crate::sim::host::{Counter, MAX_QPN};
use crate::sim::work::Gid;

/// Shorter secrets can be guessed from one captured packet.
const SHORTEST_SAFE_SECRET: usize = 16;
const LONGEST_KEY_FILE: u64 = 64 << 10;

#[derive(Clone)]
pub struct Network {
    pub ip: Ipv4Addr,
    pub(super) first_port: u16,
    pub(super) secret: Secret,
    pub(super) timeout: Duration,
}

/// Nanoseconds since 1970.
pub fn wall_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

impl Network {
    /// `None` if no interface is set.
    pub fn from_settings(settings: &Settings, device: u8) -> Result<Option<Self>> {
        let Some(iface) = &settings.iface else { return Ok(None) };
        let all = udp::interfaces().context("cannot list the network interfaces")?;
        let exact = all.iter().find(|(name, _)| name == iface);
        let (_, ip) =
            exact.or(all.iter().find(|(name, _)| name.eq_ignore_ascii_case(iface))).ok_or_else(|| {
                let names: Vec<_> = all.iter().map(|(name, _)| name).collect();
                err!(
                    libc::EINVAL,
                    "FI_SOFTEFA_IFACE={iface:?}: the interfaces with an IPv4 address are {names:?}"
                )
            })?;
        Ok(Some(Self {
            ip: *ip,
            first_port: settings.port,
            secret: secret(settings, device == 0)?,
            timeout: settings.timeout,
        }))
    }

    pub fn socket_of(&self, gid: Gid, qpn: u16) -> SocketAddrV4 {
        SocketAddrV4::new(gid.host().into(), self.first_port.wrapping_add(gid.port_offset(qpn)))
    }
}

fn secret(settings: &Settings, warns: bool) -> Result<Secret> {
    let bytes = match (&settings.key, &settings.key_file) {
        (Some(key), None) if key.0.eq_ignore_ascii_case("none") => return Ok(Secret::NONE),
        (Some(key), None) => key.0.clone().into_bytes(),
        (None, Some(path)) => {
            let (doing, mut bytes) = (format!("FI_SOFTEFA_KEY_FILE={path:?}"), Vec::new());
            let file = std::fs::File::open(path).context(&doing)?;
            std::io::Read::read_to_end(&mut std::io::Read::take(file, LONGEST_KEY_FILE + 1), &mut bytes)
                .context(&doing)?;
            // The same text must be the same key, whichever editor saved it.
            let key = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
            ensure!(!key.is_empty(), libc::EINVAL, "{doing}: the file is empty");
            ensure!(bytes.len() as u64 <= LONGEST_KEY_FILE, libc::EINVAL, "{doing}: the file is over 64 KiB");
            ensure!(
                !key.eq_ignore_ascii_case(b"none"),
                libc::EINVAL,
                "{doing}: for clear text, set FI_SOFTEFA_KEY=none instead"
            );
            key.to_vec()
        }
        (Some(_), Some(_)) => {
            return Err(err!(libc::EINVAL, "set FI_SOFTEFA_KEY or FI_SOFTEFA_KEY_FILE, not both"));
        }
        (None, None) => {
            return Err(err!(
                libc::EINVAL,
                "FI_SOFTEFA_IFACE opens ports that carry writes into memory, so it needs a secret in FI_SOFTEFA_KEY \
                 or FI_SOFTEFA_KEY_FILE. On a trusted network, FI_SOFTEFA_KEY=none chooses clear text"
            ));
        }
    };
    if warns && bytes.len() < SHORTEST_SAFE_SECRET {
        log::error!("the key is easy to guess: use {SHORTEST_SAFE_SECRET} random characters or more");
    }
    Ok(Secret::new(&bytes))
}

#[inline(always)]
pub fn send(socket: &udp::Socket, to: Option<SocketAddrV4>, run: Run) -> std::io::Result<()> {
    match run.slices {
        [packet] if run.is_one_packet() => socket.send_one(to, *packet),
        slices => socket.send(to, slices, (!run.is_one_packet()).then_some(run.segment)),
    }
}

/// A socket that only sends management queries.
impl Wire for udp::Socket {
    fn send(&mut self, to: SocketAddrV4, run: Run) {
        // A pending "port unreachable" from an earlier packet fails the first try.
        let _ = send(self, Some(to), run).or_else(|_| send(self, Some(to), run));
    }

    fn mtu(&mut self, to: SocketAddrV4) -> usize {
        udp::path_mtu(to).unwrap_or(0)
    }

    fn count(&mut self, _: Counter, _: usize) {}
}

impl Network {
    /// Sends a management datagram to a device on another host, where any queue pair answers for
    /// it. `None` if none did in time.
    pub fn ask(
        &self,
        gid: Gid,
        request: &[u8; MAD_SIZE],
        timeout: Duration,
    ) -> Result<Option<[u8; MAD_SIZE]>> {
        let socket = udp::Socket::bind(SocketAddrV4::new(self.ip, 0)).context("cannot open a UDP socket")?;
        let (mut outbox, started) = (Outbox::new(socket), Instant::now());
        let (id, mut buffer) = (u128::from_ne_bytes(random_salt()) as u64, [0; 1024]);
        // QP numbers are given out from 0, so the first few nearly always include one in use.
        for (qpns, wait) in [(0..4, timeout / 4), (4..MAX_QPN as u16, timeout)] {
            for qpn in qpns {
                let query =
                    Management { time: wall_clock().into(), dest: gid.pack(qpn).into(), mad: *request };
                outbox.lone(&self.secret, self.socket_of(gid, qpn), packet::QUERY, id, query.as_bytes());
            }
            outbox.flush();
            while started.elapsed() < wait {
                wait_readable(outbox.wire.as_fd(), Some(started + wait));
                while outbox.wire.receive_error(&mut buffer).is_ok() {}
                let Ok(found) = outbox.wire.receive(&mut buffer) else { continue };
                let packet = &mut buffer[..found.len.min(found.segment)];
                if self
                    .secret
                    .header(packet)
                    .is_ok_and(|header| header.kind == packet::ANSWER && header.flow == id)
                    && let Ok((_, Management { mad, .. })) = self.secret.open_lone(packet::ANSWER, packet)
                {
                    return Ok(Some(mad));
                }
            }
        }
        Ok(None)
    }
}
