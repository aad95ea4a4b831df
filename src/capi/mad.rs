//! Management channels.

use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::time::Duration;

use super::boundary::{Growable, Handle, Out, destroy, guard, object, publish, read_struct, read_text};
use super::device::{OpenContext, efa_context};
use crate::efa::Devices;
use crate::efa::mad::{Attribute, Channel, Mad, NodeName, Options};
use crate::error::Result;

/// A way to send management datagrams (MADs) from a device's port.
pub struct efa_mad_channel;

impl Handle for efa_mad_channel {
    type Object = (Channel, Arc<OpenContext>);
    const NAME: &str = "management channel";
}

/// The bytes of every MAD.
pub const EFA_MAD_SIZE: usize = 256;

/// Ask the subnet administrator (SA) about the target, and not the target itself.
pub const EFA_MAD_THROUGH_SA: u32 = 1;

/// What efa_mad_get can ask a node.
pub const EFA_MAD_NODE_INFO: u32 = 1;
pub const EFA_MAD_NODE_DESCRIPTION: u32 = 2;
pub const EFA_MAD_PORT_INFO: u32 = 3;
pub const EFA_MAD_PORT_COUNTERS: u32 = 4;
pub const EFA_MAD_PORT_COUNTERS_EXT: u32 = 5;
/// What it always asks the SA.
pub const EFA_MAD_NODE_RECORD: u32 = 6;
pub const EFA_MAD_PATH_RECORD: u32 = 7;

/// A channel's target is a route or a GID. With neither, it has none.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_mad_channel_attr {
    /// A directed route: "0" is the port itself, "0,1" the switch, and "0,1,N" device N - 1.
    pub route: *const c_char,
    /// 16 bytes, of a device on this host or another.
    pub gid: *const u8,
    /// Where the SA is, likewise. With neither, it is the local one.
    pub sa_route: *const c_char,
    pub sa_gid: *const u8,
    /// 0 or EFA_MAD_THROUGH_SA.
    pub flags: u32,
    /// How long each try waits for its reply. 0 means 1000.
    pub timeout_ms: u32,
    /// How many times a request is sent, at most. 0 means 3.
    pub tries: u32,
    /// To standard error: 1 for a line for each try, 2 for a dump of each MAD as well.
    pub trace: u32,
}

// SAFETY: integers and raw pointers only.
unsafe impl Growable for efa_mad_channel_attr {}

/// # Safety
/// Each pointer is NULL, or as `efa_mad_channel_attr` says.
unsafe fn read_target(route: *const c_char, gid: *const u8) -> Result<Option<NodeName>> {
    // SAFETY: the caller's promise.
    unsafe {
        match (route.is_null(), gid.cast::<[u8; 16]>().as_ref()) {
            (true, gid) => gid.map(|gid| NodeName::gid(*gid)).transpose(),
            (false, None) => NodeName::route(&read_text(route)?.to_string_lossy()).map(Some),
            (false, Some(_)) => Err(err!(libc::EINVAL, "give a route or a GID, and not both")),
        }
    }
}

/// # Safety
/// `mad` is NULL, or `EFA_MAD_SIZE` bytes there may be read.
unsafe fn read_mad(mad: *const u8) -> Result<Mad> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { mad.cast::<[u8; EFA_MAD_SIZE]>().as_ref() };
    bytes.map(|bytes| Mad(*bytes)).ok_or_else(|| err!(libc::EINVAL, "the MAD is NULL"))
}

/// Opens a channel on the device's port. It asks for the paths to a GID and to the SA now, and
/// gives -EHOSTUNREACH if there is none, or -ETIMEDOUT. A failure leaves nothing open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_open_mad_channel(
    ctx: *mut efa_context,
    attr: *const efa_mad_channel_attr,
    size: usize,
    channel: *mut *mut efa_mad_channel,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (out, attr) = unsafe { (Out::new(channel)?, read_struct(attr, size)?) };
        // SAFETY: as above.
        let (target, sa) =
            unsafe { (read_target(attr.route, attr.gid)?, read_target(attr.sa_route, attr.sa_gid)?) };
        ensure!(
            attr.flags & !EFA_MAD_THROUGH_SA == 0,
            libc::EOPNOTSUPP,
            "unknown flags in {:#x}",
            attr.flags
        );
        ensure!(attr.trace <= 2, libc::EINVAL, "the trace level is 0, 1 or 2");
        let usual = Options::default();
        let options = Options {
            target,
            sa,
            through_sa: attr.flags & EFA_MAD_THROUGH_SA != 0,
            timeout: if attr.timeout_ms == 0 {
                usual.timeout
            } else {
                Duration::from_millis(attr.timeout_ms.into())
            },
            tries: if attr.tries == 0 { usual.tries } else { attr.tries },
            trace: attr.trace,
        };
        let context = object(ctx)?;
        let devices = Devices::open()?;
        out.set(publish(Arc::new((
            Channel::open(&devices.contexts, context.context.dev_idx, options)?,
            context,
        ))))
    })
}

/// Gives -EBUSY while another thread waits for a reply on it.
#[unsafe(no_mangle)]
pub extern "C" fn efa_close_mad_channel(channel: *mut efa_mad_channel) -> c_int {
    guard(|| destroy(channel))
}

/// Gets one EFA_MAD_* attribute of the target, and puts the whole reply in `reply`, of EFA_MAD_SIZE
/// bytes. Through the SA, that is a NodeRecord or a PortInfoRecord. `port` picks one of the switch's,
/// and 0 is the node's own. Gives -ETIMEDOUT, -EDESTADDRREQ if there is no target, or -EREMOTEIO for
/// a status other than 0, which efa_last_error() names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_mad_get(
    channel: *mut efa_mad_channel,
    attribute: u32,
    port: u32,
    reply: *mut u8,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        let out = unsafe { Out::new(reply.cast::<[u8; EFA_MAD_SIZE]>()) }?;
        let attribute = match attribute {
            EFA_MAD_NODE_INFO => Attribute::NodeInfo,
            EFA_MAD_NODE_DESCRIPTION => Attribute::NodeDescription,
            EFA_MAD_PORT_INFO => Attribute::PortInfo,
            EFA_MAD_PORT_COUNTERS => Attribute::PortCounters,
            EFA_MAD_PORT_COUNTERS_EXT => Attribute::PortCountersExtended,
            EFA_MAD_NODE_RECORD => Attribute::NodeRecord,
            EFA_MAD_PATH_RECORD => Attribute::PathRecord,
            _ => return Err(err!(libc::EOPNOTSUPP, "the attribute, {attribute}, is not one of EFA_MAD_*")),
        };
        let port = u8::try_from(port).map_err(|_| err!(libc::EINVAL, "port numbers end at 255"))?;
        out.set(object(channel)?.0.get(attribute, port)?.0)
    })
}

/// Sends a MAD of your own making, and gives 0 when any reply comes: read its status. A
/// directed-route MAD follows its route. Another goes to `dlid`, or if that is 0, to the SA or the
/// target, as its class says. `request` and `reply` may be the same EFA_MAD_SIZE bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_mad_transact(
    channel: *mut efa_mad_channel,
    dlid: u16,
    request: *const u8,
    reply: *mut u8,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (request, out) = unsafe { (read_mad(request)?, Out::new(reply.cast::<[u8; EFA_MAD_SIZE]>())?) };
        out.set(object(channel)?.0.transact(&request, (dlid != 0).then_some(dlid))?.0)
    })
}

/// Reads a field of a MAD by the name that a dump gives it, such as "status" or "port_guid". Gives
/// -ENOENT if this MAD has none such, and -EOVERFLOW for a GID or a description.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_mad_field(mad: *const u8, name: *const c_char, value: *mut u64) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (mad, name, out) =
            unsafe { (read_mad(mad)?, read_text(name)?.to_string_lossy(), Out::new(value)?) };
        let field = mad
            .header_fields()
            .chain(mad.data_fields())
            .find(|field| field.name().eq_ignore_ascii_case(&name));
        let field = field.ok_or_else(|| err!(libc::ENOENT, "{} has no field {name:?}", mad.summary()))?;
        ensure!(field.bits <= 64, libc::EOVERFLOW, "the field {name:?} has {} bits", field.bits);
        out.set(mad.get(field) as u64)
    })
}
