use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::{
    ProptestConfig, Strategy, any, prop, prop_assert, prop_assert_eq, prop_oneof, proptest,
};

use super::administrator::{PATH_DGID, PATH_SGID};
use super::layout::{Attribute, header, path_record, port_info, port_state, status};
use super::{Address, Mad, SWITCH_LID, Subnet, answer};
use crate::settings::Settings;
use crate::sim::{Device, Gid, HostId, Profile};

/// A device for each list of faults, seen from the first.
fn subnet(faults: &[&str]) -> Subnet {
    let open = |(index, faults): (u8, &&str)| {
        Arc::new(
            Device::open(
                HostId::current().unwrap(),
                index,
                Some(Profile::EFA1),
                &Settings { faults: faults.to_string(), ..Settings::default() },
            )
            .unwrap(),
        )
    };
    let devices: Vec<_> = (0..).zip(faults).map(open).collect();
    Subnet { port: devices[0].clone(), devices }
}

fn path(from: Gid, to: Gid) -> Mad {
    let [from, to] = [from, to].map(|gid| u128::from_be_bytes(gid.to_bytes()));
    Mad::lookup(Attribute::PathRecord, &[(PATH_SGID, from), (PATH_DGID, to)])
}

#[test]
fn one_port_that_is_down_leaves_the_others_be() {
    let subnet = subnet(&["", "port=down", ""]);
    let ask = |request: &Mad, lid| subnet.deliver(request, Address::Lid(lid), Duration::ZERO).unwrap();
    for (index, up) in [(1, false), (2, true)] {
        let (mut request, port) = (Mad::request(Attribute::PortInfo), index as u8 + 1);
        assert_eq!(answer(&subnet.devices[index], &request.0).is_some(), up);
        assert_eq!(ask(&request, u16::from(port) + SWITCH_LID).is_some(), up);
        request.direct(&[1, port]);
        assert_eq!(ask(&request, 0).is_some(), up);

        request.direct(&[1]);
        request.fill(&[(header::ATTR_MOD, port.into())]);
        let state = port_info::PORT_STATE.get(ask(&request, 0).unwrap().data());
        assert_eq!(state, if up { port_state::ACTIVE } else { port_state::DOWN });
        let found = ask(&path(subnet.port.gid, subnet.devices[index].gid), SWITCH_LID).unwrap();
        assert_eq!(found.get(header::STATUS), if up { status::OK } else { status::NO_RECORDS });
    }
}

#[test]
fn a_device_gives_other_hosts_the_path_to_itself_only() {
    let subnet = subnet(&["", ""]);
    let stranger = Gid::new(!subnet.port.gid.host(), 0);
    let ask = |to| Mad(answer(&subnet.port, &path(stranger, to).0).unwrap());
    assert_eq!(path_record::HOP_LIMIT.get(ask(subnet.port.gid).data()), 64);
    assert_eq!(ask(subnet.devices[1].gid).get(header::STATUS), status::NO_RECORDS);
    assert_eq!(ask(stranger).get(header::STATUS), status::NO_RECORDS);
}

/// Mostly zeros under a plausible header, since pure noise never gets past the version.
fn nearly_a_request() -> impl Strategy<Value = [u8; 256]> {
    use Attribute::{NodeInfo, NodeRecord, PathRecord, PortCounters, PortInfo, PortInfoRecord};
    let all = vec![NodeInfo, PortInfo, PortCounters, NodeRecord, PortInfoRecord, PathRecord];
    let route = prop::option::of(prop::collection::vec(0..4u8, 0..4));
    let damage = prop::collection::vec((prop_oneof![0..72usize, 0..256usize], any::<u8>()), 0..8);
    (prop::sample::select(all), route, damage).prop_map(|(attribute, route, damage)| {
        let mut request = Mad::request(attribute);
        route.inspect(|exits| request.direct(exits));
        damage.into_iter().for_each(|(at, byte)| request.0[at] = byte);
        request.0
    })
}

#[test]
fn any_request_gets_its_own_reply_or_none_and_no_reply_gets_one() {
    let subnet = subnet(&["", ""]);
    proptest!(ProptestConfig::with_cases(2000), |(request in nearly_a_request())| {
        let near = subnet.deliver(&Mad(request), Address::Lid(SWITCH_LID), Duration::ZERO).unwrap();
        prop_assert_eq!(near.is_some(), Mad(request).wants_reply());
        for reply in near.into_iter().chain(answer(&subnet.port, &request).map(Mad)) {
            prop_assert!(reply.answers(&Mad(request)) && answer(&subnet.port, &reply.0).is_none());
            prop_assert!(!reply.dump().contains('\x1b'));
        }
    });
}
