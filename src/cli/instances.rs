//! `softefa instances`: the instance types, and the PCI tree of one.

use std::sync::Arc;

use serde_json::{Value, json};

use super::output::{self, Table};
use crate::error::Result;
use crate::instance::{BUILT_IN, Function, Instance, Kind};
use crate::settings;

#[derive(clap::Args)]
pub struct Args {
    /// A type or a TOML file, to draw
    #[arg(value_name = "TYPE", value_parser = |text: &str| settings::instance(text.trim()))]
    instance: Option<Arc<Instance>>,
    /// Print its file, as a start for one of your own
    #[arg(long, requires = "instance", conflicts_with = "json")]
    toml: bool,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let Some(instance) = args.instance else { return list(json) };
    if args.toml {
        return output::print(instance.text.trim_end());
    }
    if json {
        return output::print_json(&to_json(&instance));
    }
    let mut table = Table::new([instance.name(), "WHAT", "PCIE"]);
    for group in instance.groups() {
        let package = group.package.map(|package| format!(" of package {package}")).unwrap_or_default();
        table.row([
            format!("bus {:02x}", group.buses().start()),
            format!("host bridge{package}"),
            "-".into(),
        ]);
        draw(&instance, &instance.tree(group), "", &mut table);
    }
    output::print(table)
}

fn rdma(instance: &Instance) -> Vec<&'static str> {
    ["read", "write"].into_iter().filter(|op| instance.efa.has_rdma(op)).collect()
}

fn list(json: bool) -> Result<()> {
    let all = BUILT_IN.map(|(name, _)| Instance::find(name).expect("the built-in files are valid"));
    if json {
        return output::print_json(&all.iter().map(to_json).collect());
    }
    let mut table = Table::new(["TYPE", "EFAS", "PART", "LINK", "RDMA", "GPUS"]);
    for instance @ Instance { efa, gpu, .. } in &all {
        table.row([
            instance.name().into(),
            instance.efas().len().to_string(),
            format!("{:x}", efa.part()),
            format!("{} Gb/s", efa.gbps()),
            output::or_dash(&rdma(instance).join(", ")),
            gpu.as_ref().map_or("-".into(), |gpu| format!("{} {}", instance.gpus().len(), gpu.model)),
        ]);
    }
    output::print(table)
}

fn to_json(instance: &Instance) -> Value {
    let efas =
        instance.efas().into_iter().map(|pci| json!({"device": pci.device_name(), "pci": pci.to_string()}));
    let model = instance.gpu.as_ref().map(|gpu| &gpu.model);
    let gpus = instance.gpus().into_iter().map(|pci| json!({"model": model, "pci": pci.to_string()}));
    json!({
        "name": instance.name(), "part": format!("{:x}", instance.efa.part()), "gbps": instance.efa.gbps(),
        "rdma": rdma(instance), "efas": Value::from_iter(efas), "gpus": Value::from_iter(gpus),
    })
}

fn draw(instance: &Instance, functions: &[Function], margin: &str, table: &mut Table) {
    for (index, Function { kind, address, pcie, children }) in functions.iter().enumerate() {
        let (branch, below) = if index + 1 == functions.len() { ('└', ' ') } else { ('├', '│') };
        let what = match (kind, &instance.gpu) {
            (Kind::Efa(number), _) => format!("EFA {number}, {}", address.device_name()),
            (Kind::Gpu(number), Some(gpu)) => format!("GPU {number}, {}", gpu.model),
            _ => "bridge".into(),
        };
        let speed = pcie.map_or("-".into(), |link| format!("{:.1} GB/s", link.gigabytes()));
        table.row([format!("{margin}{branch}─{address}"), what, speed]);
        draw(instance, children, &format!("{margin}{below} "), table);
    }
}
