//! A list of faults as separate items, so that a hunt can leave some out.

use crate::efa::{Chaos, Faults};

/// The part of `explore` that is no choice, and disturbs nothing.
pub const DEVICE_RDMA: &str = "device-rdma";

/// The items of a list, with `chaos` expanded into the faults that it stands for. All from the first `host=` on
/// is one item, since each depends on those before it.
pub fn kinds(list: &str) -> Vec<String> {
    let (mut kinds, mut items) = (Vec::<String>::new(), Faults::items(list));
    if let Some(first) = items.iter().position(|item| item.to_lowercase().starts_with("host=")) {
        let scoped = items.split_off(first).join(",");
        items.push(scoped);
    }
    for item in items {
        let expanded = match item.to_lowercase().as_str() {
            "chaos" => Chaos::all().words().collect(),
            "none" => {
                kinds.clear();
                continue;
            }
            _ => vec![item],
        };
        // It stays only if it has a group to act on.
        if let Some(word) = expanded[0].to_lowercase().strip_prefix('-') {
            kinds.retain(|kind| !kind.eq_ignore_ascii_case(word));
            if !kinds.iter().any(|kind| explores(kind)) {
                continue;
            }
        }
        kinds.retain(|kind| !expanded.contains(kind));
        kinds.extend(expanded);
    }
    kinds
}

/// Whether an item has operations chosen one by one, so that a replay file can list them.
pub fn explores(item: &str) -> bool {
    item.parse::<Faults>().is_ok_and(|faults| !faults.explored.is_empty())
}

/// The items that a replay file's choices cannot stand in for.
pub fn unexplored(kinds: &[String]) -> Vec<String> {
    let rest = |item: &String| match item.parse::<Faults>() {
        Ok(faults) if explores(item) => faults.device_rdma.then(|| DEVICE_RDMA.into()),
        _ => (!item.starts_with('-')).then(|| item.clone()),
    };
    kinds.iter().filter_map(rest).collect()
}

/// The inverse of `kinds`.
pub fn list(kinds: &[String]) -> String {
    match kinds {
        [] => "none".into(),
        _ if Chaos::all().words().eq(kinds.iter().cloned()) => "chaos".into(),
        _ => kinds.join(","),
    }
}

#[cfg(test)]
mod tests {
    use super::{Chaos, Faults, kinds, list};

    #[test]
    fn a_list_means_the_same_when_taken_apart() {
        for typed in [
            "Chaos",
            "split, chaos delay = 5 us",
            "drop=1%,none,late",
            "chaos,-Late",
            "explore,chaos,-eagain,errors,-kill",
            "delay=1us,delay=2us,delay=1us",
        ] {
            assert_eq!(list(&kinds(typed)).parse::<Faults>(), typed.parse(), "{typed}");
        }
        assert_eq!(kinds("chaos").len(), Chaos::all().words().count());
    }
}
