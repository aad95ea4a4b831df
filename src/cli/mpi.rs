//! What makes Open MPI and MPICH use softefa.
//!
//! A script may hide the launcher, so one set of variables serves every MPI, and each ignores the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;
use std::process::Command;

/// The variables that the user has not set. Flags to mpirun override them in turn.
pub fn selection(provider: &str) -> BTreeMap<String, OsString> {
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
    // MPICH knows each of its variables under three prefixes.
    let mpich = [("CH4_NETMOD", "ofi"), ("NOLOCAL", "1")];
    let is_set =
        |prefixes: &[&str], name| prefixes.iter().any(|p| env::var_os(format!("{p}{name}")).is_some());

    let file = env::home_dir().and_then(|home| std::fs::read(home.join(".openmpi/mca-params.conf")).ok());
    let file = String::from_utf8_lossy(file.as_deref().unwrap_or_default());
    let in_file =
        |name| file.lines().any(|line| line.split_once('=').is_some_and(|(key, _)| key.trim() == name));

    let open_mpi = open_mpi.into_iter().filter(|(name, _)| !is_set(&["OMPI_MCA_"], *name) && !in_file(*name));
    let mpich =
        mpich.into_iter().filter(|(name, _)| !is_set(&["MPIR_CVAR_", "MPIR_PARAM_", "MPICH_"], *name));
    let open_mpi = open_mpi.map(|(name, value)| (format!("OMPI_MCA_{name}"), value.into()));
    open_mpi.chain(mpich.map(|(name, value)| (format!("MPIR_CVAR_{name}"), value.into()))).collect()
}

/// Has Open MPI pass our variables to ranks on other hosts. MPICH passes everything by itself.
pub fn forward(command: &mut Command) {
    let mut names: BTreeSet<_> = env::vars_os().map(|(name, _)| name).collect();
    for (name, value) in command.get_envs() {
        match value {
            Some(_) => names.insert(name.into()),
            None => names.remove(name),
        };
    }
    let ours = |name: &&str| name.starts_with("FI_SOFTEFA_") || name.starts_with("FI_PROVIDER");
    let names: Vec<_> = names.iter().filter_map(|name| name.to_str()).filter(ours).collect();
    // Version 4 refuses -x beside mca_base_env_list, but not beside the list that its tuning files fill.
    for (list, default, separator) in [
        ("OMPI_MCA_mca_base_env_list_internal", None, ";"),
        ("PMIX_MCA_pmdl_ompi_include_envars", Some("OMPI_*"), ","),
    ] {
        let theirs = env::var(list).ok();
        let all: Vec<_> = theirs.as_deref().or(default).into_iter().chain(names.iter().copied()).collect();
        command.env(list, all.join(separator));
    }
}
