//! What makes Open MPI, MPICH and Intel MPI use softefa.
//!
//! A script may hide the launcher, so one set of variables serves every MPI, and each ignores the rest.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use crate::efa::Faults;

/// What makes a launcher start ranks on simulated hosts.
pub struct Cluster {
    /// The hosts' names, a line each.
    pub host_file: PathBuf,
    /// Stands in for rsh.
    pub agent: PathBuf,
}

/// The variables that the user has not set. Flags to mpirun override them in turn.
pub fn selection(provider: &str, cluster: Option<&Cluster>) -> BTreeMap<String, OsString> {
    let open_mpi = [
        ("opal_common_ofi_provider_include", provider),
        // Messages go as on EFA.
        ("pml", "cm"),
        ("mtl", "ofi"),
        // Version 5 carries windows on btl/ofi. Mode 2 lets it carry messages, for those who choose ob1.
        ("btl", "self,ofi"),
        ("btl_ofi_mode", "2"),
        // Version 4 crashes there, so its osc/rdma gives way to osc/pt2pt, which Debian turns off.
        ("osc_rdma_mtls", "ofi"),
        ("osc", "^ucx"),
    ];
    let open_mpi = open_mpi.map(|(name, value)| (format!("OMPI_MCA_{name}"), OsString::from(value)));
    let own = |pairs: &[(&str, &str)]| {
        Vec::from_iter(pairs.iter().map(|(name, value)| ((*name).into(), value.into())))
    };
    let placing = match cluster {
        // Else MPICH and Intel MPI would keep ranks on one node in their own shared memory.
        None => own(&[("MPIR_CVAR_NOLOCAL", "1"), ("I_MPI_FABRICS", "ofi")]),
        Some(Cluster { host_file, agent }) => {
            let (host_file, agent) = (&*host_file.to_string_lossy(), &*agent.to_string_lossy());
            // Ranks go round the hosts. None is bound, since each host would bind its first to the same CPU.
            own(&[
                ("OMPI_MCA_orte_default_hostfile", host_file),
                ("OMPI_MCA_plm_rsh_agent", agent),
                ("OMPI_MCA_rmaps_base_mapping_policy", "node:oversubscribe"),
                ("OMPI_MCA_hwloc_base_binding_policy", "none"),
                ("OMPI_MCA_orte_leave_session_attached", "1"),
                ("OMPI_MCA_oob_tcp_if_include", "lo"),
                ("PRTE_MCA_prte_default_hostfile", host_file),
                ("PRTE_MCA_plm_ssh_agent", agent),
                ("PRTE_MCA_rmaps_default_mapping_policy", "node:oversubscribe"),
                ("PRTE_MCA_hwloc_default_binding_policy", "none"),
                ("PRTE_MCA_prte_leave_session_attached", "1"),
                ("PRTE_MCA_prte_if_include", "lo"),
                ("HYDRA_HOST_FILE", host_file),
                ("HYDRA_LAUNCHER", "rsh"),
                ("HYDRA_LAUNCHER_EXEC", agent),
                ("I_MPI_HYDRA_HOST_FILE", host_file),
                ("I_MPI_HYDRA_BOOTSTRAP", "rsh"),
                ("I_MPI_HYDRA_BOOTSTRAP_EXEC", agent),
                ("I_MPI_PERHOST", "1"),
                ("I_MPI_PIN", "0"),
            ])
        }
    };
    let all = open_mpi.into_iter().chain(own(&[("MPIR_CVAR_CH4_NETMOD", "ofi")])).chain(placing);
    all.filter(|(name, _)| !is_set(name)).collect()
}

fn is_set(variable: &str) -> bool {
    // MPICH knows each of its variables under three prefixes.
    let of_mpich = |name| {
        ["MPIR_PARAM_", "MPICH_"].iter().any(|prefix| env::var_os(format!("{prefix}{name}")).is_some())
    };
    env::var_os(variable).is_some()
        || variable.strip_prefix("MPIR_CVAR_").is_some_and(of_mpich)
        || variable.strip_prefix("OMPI_MCA_").and_then(users_parameter).is_some()
}

/// One of Open MPI's, from the environment or the user's own file.
fn users_parameter(name: &str) -> Option<String> {
    env::var(format!("OMPI_MCA_{name}")).ok().or_else(|| {
        let file = std::fs::read(env::home_dir()?.join(".openmpi/mca-params.conf")).ok()?;
        let file = String::from_utf8_lossy(&file);
        let (_, value) =
            file.lines().filter_map(|line| line.split_once('=')).rfind(|(key, _)| key.trim() == name)?;
        Some(value.trim().into())
    })
}

/// Has Open MPI pass softefa's variables, and `others`, to ranks on other hosts. MPICH does so by itself.
pub fn forward(command: &mut Command, args: &mut [OsString], others: impl Fn(&str) -> bool + Copy) {
    let mut variables: BTreeMap<_, _> = env::vars_os().map(|(name, value)| (name, Some(value))).collect();
    variables.extend(command.get_envs().map(|(name, value)| (name.into(), value.map(Into::into))));
    let ours = variables
        .iter()
        .filter_map(|(name, value)| Some((name.to_str()?, value.as_ref()?.to_string_lossy())))
        .filter(|(name, _)| {
            name.starts_with("FI_SOFTEFA_") || name.starts_with("FI_PROVIDER") || others(name)
        });

    // Version 4 has two lists, and refuses to mix them. -x fills the internal one.
    const LIST: &str = "mca_base_env_list";
    let entries: Vec<_> = ours.clone().filter_map(|(name, value)| entry(name, &value)).collect();
    let delimiter = users_parameter("mca_base_env_list_delimiter").unwrap_or(";".into());
    let before = |theirs: &str| format!("{}{delimiter}{theirs}", entries.join(&delimiter));
    let is_flag = |words: &[OsString]| words[0].as_encoded_bytes().ends_with(b"mca") && words[1] == LIST;
    if let Some(at) = args.windows(3).position(is_flag) {
        args[at + 2] = before(&args[at + 2].to_string_lossy()).into();
    } else if let Some(theirs) = users_parameter(LIST) {
        command.env(format!("OMPI_MCA_{LIST}"), before(&theirs));
    } else {
        command.env(format!("OMPI_MCA_{LIST}_internal"), entries.join(";"));
    }

    let list = "PMIX_MCA_pmdl_ompi_include_envars";
    let theirs = env::var(list).unwrap_or("OMPI_*".into());
    command.env(list, ours.fold(theirs, |names, (name, _)| format!("{names},{name}")));
}

/// Version 4 loses a value that has `=` in it, unless its list spells the value out. That list goes on
/// a remote shell's command line, which is no place for a secret or for what a shell expands.
fn entry(name: &str, value: &str) -> Option<String> {
    let is_plain = |c: char| c.is_alphanumeric() || " %+,-./:=@[]_".contains(c);
    match name {
        _ if !value.contains('=') => Some(name.into()),
        "FI_SOFTEFA_KEY" => None,
        "FI_SOFTEFA_FAULTS" => Some(format!("{name}={}", Faults::items(value).join(","))),
        _ => value.chars().all(is_plain).then(|| format!("{name}={value}")),
    }
}

#[cfg(test)]
mod tests {
    use super::entry;

    #[test]
    fn only_harmless_values_are_spelled_out() {
        assert_eq!(
            entry("FI_SOFTEFA_FAULTS", "late; delay = 1 us").unwrap(),
            "FI_SOFTEFA_FAULTS=late,delay=1us"
        );
        assert_eq!(entry("FI_SOFTEFA_KEY", "c2VjcmV0").unwrap(), "FI_SOFTEFA_KEY");
        assert_eq!(entry("FI_SOFTEFA_KEY", "c2VjcmV0cw=="), None);
        assert_eq!(entry("FI_SOFTEFA_JOB", "a=$(id)"), None);
    }
}
