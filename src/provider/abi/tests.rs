use std::fmt::Write as _;

use super::constants::{CONSTANTS, version};
use super::structs::{
    CQ_ERR_SRC_ADDR, DOMAIN_MAX_CNTR_VALUE, DOMAIN_MAX_EP_AUTH_KEY, DOMAIN_MAX_ERR_CNTR_VALUE,
    DOMAIN_MAX_GROUP_ID, FIELDS,
};

/// Set `CPATH` to try another version's headers.
#[test]
fn the_abi_matches_the_installed_headers() {
    let mut source = String::from("#include <stddef.h>\n");
    for header in
        ["fabric", "fi_atomic", "fi_cm", "fi_collective", "fi_ext", "fi_tagged", "providers/fi_prov"]
    {
        writeln!(source, "#include <rdma/{header}.h>").unwrap();
    }
    let mut check = |since: u32, claim: String| {
        let condition = format!("FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= {since}");
        writeln!(source, "#if {condition}\n_Static_assert({claim}, \"{claim}\");\n#endif").unwrap();
    };
    for (since, name, value) in CONSTANTS {
        check(*since, format!("(long long)({name}) == {value}LL"));
    }
    for (name, field, offset, size) in FIELDS {
        let field = field.trim_start_matches("r#");
        check(0, format!("offsetof(struct {name}, {field}) == {offset}"));
        check(0, format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
    }
    for (since, field, offset) in [
        (version(1, 20), "fi_cq_err_entry, src_addr", CQ_ERR_SRC_ADDR),
        (version(1, 20), "fi_domain_attr, max_ep_auth_key", DOMAIN_MAX_EP_AUTH_KEY),
        (version(2, 0), "fi_domain_attr, max_group_id", DOMAIN_MAX_GROUP_ID),
        (version(2, 5), "fi_domain_attr, max_cntr_value", DOMAIN_MAX_CNTR_VALUE),
        (version(2, 5), "fi_domain_attr, max_err_cntr_value", DOMAIN_MAX_ERR_CNTR_VALUE),
    ] {
        check(since, format!("offsetof(struct {field}) == {offset}"));
    }
    assert!(crate::os::abi::compiles(&source, None));
}
