//! Instance files, as people write and miswrite them.

use super::{BUILT_IN, Instance};

const FILE: &str = r#"name = "mine"
[efa]
part = "efa2"
gbps = 200
rdma = ["read", "write"]
pcie = "gen4 x16"
[[group]]
root_bus = "44"
efas = ["55:00.0",
        "5a:00.0"]
[[group]]
efas = ["60:1b.0"]
"#;

#[test]
fn a_type_is_found_by_any_form_of_its_name() {
    for (name, _) in BUILT_IN {
        assert_eq!(Instance::find(name).unwrap().name(), name);
    }
    assert_eq!(Instance::find("P5").unwrap().source, "p5.48xlarge");
    assert!(Instance::find("p5e").unwrap_err().contains("one of c5n.18xlarge, g5"));
    assert!(Instance::find("gone.toml").unwrap_err().contains("No such file"));
}

#[test]
fn a_file_works_as_people_save_it() {
    let typed = FILE.replace('\n', " \r\n").replace("efa2", "0xEFA2").replace("gen4 x16", "Gen 4 X16");
    let typed = format!("\u{feff}{}", typed.replace("5a:", " 0000:5A:").replace("read", "READ "));
    let facts = |text| {
        let instance = Instance::parse("", text).unwrap();
        (instance.efas(), instance.efa.part(), instance.efa.pcie, instance.efa.has_rdma("read"))
    };
    assert_eq!(facts(&typed), facts(FILE));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (right, wrong, says) in [
        ("mine", "mi\\nne", "line 1: name takes"),
        ("efa2", "1234", "line 3: part takes"),
        ("gbps", "GBps", "line 4: unknown field `GBps`, expected one of `part`, `gbps`"),
        ("200", "150", "line 4: gbps takes"),
        ("200", "200 Gb/s", "line 4: "),
        ("\"read\", ", "", "line 5: rdma takes"),
        ("x16", "x3", "line 6: \"gen4 x3\" is no PCIe link"),
        ("\"44\"", "\"444\"", "line 8: \"444\" is not 2 hexadecimal digits"),
        ("55:00.0", "46:00.0", "line 9: behind a switch"),
        ("5a:00.0", "55:00.0", "line 10: 0000:55:00.0 is taken"),
        ("5a:00.0", "5a:20.0", "line 10: \"5a:20.0\" is no PCI address"),
        ("60:1b", "50:1b", "line 11: its buses overlap"),
        ("efas = [\"60", "gpus = [\"60", "line 11: gpus need a [gpu] table"),
        ("1b.0\"", "1b.0\", \"61:00.0\"", "line 12: with no root_bus"),
    ] {
        let error = Instance::parse("f", &FILE.replace(right, wrong)).unwrap_err();
        assert!(error.contains(says), "{wrong}: {error}");
    }
    let many = Vec::from_iter((0..31).map(|slot| format!("\"60:{slot:x}.0\"")));
    let error = Instance::parse("f", &FILE.replace("\"60:1b.0\"", &many.join(","))).unwrap_err();
    assert!(error.contains("line 12: there may be 32 devices"), "{error}");
}
