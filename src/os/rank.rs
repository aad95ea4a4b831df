//! A name for this process that is the same in every run of its job, and differs from those of the others.

use std::sync::OnceLock;

use super::fork::PerProcess;
use super::thread::Family;

/// The variables in which launchers give the rank, and the number of ranks.
const OF_LAUNCHERS: [[&str; 2]; 4] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["RANK", "WORLD_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];

pub struct Rank {
    /// The launcher's number for it. Otherwise the job's first process is `main`, its children are 0, 1 and so
    /// on by age, and theirs 0.0, 0.1 and so on.
    pub name: String,
    /// Its place among the `count` processes of the job.
    pub index: u64,
    pub count: u64,
}

impl Rank {
    pub const FIRST: &str = "main";

    /// It depends on which of its elders live at the first call.
    pub fn own() -> &'static Self {
        static OWN: PerProcess<OnceLock<Rank>> = PerProcess::new();
        OWN.get().get_or_init(|| Self::from_launcher().unwrap_or_else(Self::from_family))
    }

    fn from_launcher() -> Option<Self> {
        let number = |name: &str| std::env::var(name).ok()?.parse().ok();
        // A job of one task may fork its ranks.
        let numbers = |[rank, size]: &[&str; 2]| number(rank).zip(number(size).filter(|size| *size > 1));
        OF_LAUNCHERS.iter().find_map(numbers).map(|(index, count)| Self {
            name: format!("{index}"),
            index,
            count,
        })
    }

    fn from_family() -> Self {
        // The job's first process is the eldest that started with this variable as we have it.
        let names = ["FI_SOFTEFA_LAUNCHER", "FI_SOFTEFA_REPLAY", "FI_SOFTEFA_FAULTS"];
        let mark = names.iter().find_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
        let is_marked = |pid: &u32| {
            let variables = super::sys::uncancellable(|| std::fs::read(format!("/proc/{pid}/environ")));
            let is_mark = |variable: &[u8]| mark.as_ref().is_some_and(|mark| mark.as_bytes() == variable);
            variables.is_ok_and(|variables| variables.split(|byte| *byte == 0).any(is_mark))
        };
        let (family, own) = (Family::now(), std::process::id());
        let (mut first, mut path) = (own, Vec::new());
        while let Some(parent) = family.parent(first).filter(is_marked) {
            path.insert(0, family.children(parent).take_while(|child| *child != first).count().to_string());
            first = parent;
        }
        let mut all = vec![first];
        for next in 0.. {
            let Some(parent) = all.get(next) else { break };
            all.extend(family.children(*parent));
        }
        Self {
            name: if path.is_empty() { Self::FIRST.into() } else { path.join(".") },
            index: all.iter().take_while(|pid| **pid != own).count() as u64,
            count: all.len() as u64,
        }
    }
}
