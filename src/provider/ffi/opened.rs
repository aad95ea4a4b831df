//! The open fabrics and domains. A strict `fi_getinfo` names one that suits an entry, as AWS's does.

use parking_lot::Mutex;

use crate::os::fork::PerProcess;
use crate::provider::info::{Attrs, Flavor, Info};

struct Domain {
    fid: usize,
    name: Option<String>,
    caps: u64,
    mode: u64,
    mr_mode: i32,
}

struct Fabric {
    fid: usize,
    is_direct: bool,
    domains: Vec<Domain>,
}

static OPEN: PerProcess<Mutex<Vec<Fabric>>> = PerProcess::new();

pub fn add_fabric(fid: usize, is_direct: bool) {
    OPEN.get().lock().push(Fabric { fid, is_direct, domains: Vec::new() });
}

pub fn add_domain(fabric: usize, fid: usize, info: &Info) {
    let attr = info.domain.unwrap_or_default();
    let domain = Domain {
        fid,
        name: info.domain_name.clone(),
        caps: info.caps | attr.caps,
        mode: info.mode,
        mr_mode: attr.mr_mode,
    };
    if let Some(fabric) = OPEN.get().lock().iter_mut().find(|known| known.fid == fabric) {
        fabric.domains.push(domain);
    }
}

pub fn remove(fid: usize) {
    OPEN.get().lock().retain_mut(|fabric| {
        fabric.domains.retain(|domain| domain.fid != fid);
        fabric.fid != fid
    });
}

/// The oldest fabric of the entry's name, and the oldest of its domains that has the entry's caps. 0 stands for none.
pub fn find(attrs: &Attrs) -> [usize; 2] {
    let suits = |domain: &&Domain| {
        domain.name.as_ref() == Some(&attrs.domain_name)
            && (attrs.caps | attrs.domain.caps) & !domain.caps == 0
            && domain.mode & !attrs.mode == 0
            && domain.mr_mode & !attrs.domain.mr_mode == 0
    };
    let open = OPEN.get().lock();
    let fabric = open.iter().find(|fabric| fabric.is_direct == (attrs.flavor == Flavor::Direct));
    fabric.map_or([0; 2], |fabric| {
        [fabric.fid, fabric.domains.iter().find(suits).map_or(0, |domain| domain.fid)]
    })
}
