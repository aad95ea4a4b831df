//! A list of faults as separate items, so that a hunt can leave some out.

use crate::efa::{Chaos, Faults};

/// The items of a list, with `chaos` expanded into the faults that it stands for. All from the first `host=` on
/// is one item, since each depends on those before it.
pub fn kinds(list: &str) -> Vec<String> {
    let (mut kinds, mut items) = (Vec::new(), Faults::items(list));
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
        kinds.retain(|kind| !expanded.contains(kind));
        kinds.extend(expanded);
    }
    kinds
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
        for typed in
            ["Chaos", "split, chaos delay = 5 us", "drop=1%,none,late", "delay=1us,delay=2us,delay=1us"]
        {
            assert_eq!(list(&kinds(typed)).parse::<Faults>(), typed.parse(), "{typed}");
        }
        assert_eq!(kinds("chaos").len(), Chaos::all().words().count());
    }
}
