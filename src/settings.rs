//! Every `FI_SOFTEFA_*` setting, in one table.

use std::ops::RangeInclusive;

use crate::error::Result;

pub const MAX_DEVICES: u8 = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub devices: u8,
    pub cma: bool,
    pub as_efa: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { devices: 1, cma: true, as_efa: false }
    }
}

pub struct Setting {
    /// The variable's name after `FI_SOFTEFA_`.
    pub name: &'static str,
    pub help: &'static str,
    /// On failure, says what the setting takes.
    apply: fn(&mut Settings, &str) -> Result<(), String>,
}

pub const TABLE: &[Setting] = &[
    Setting {
        name: "DEVICES",
        help: "Number of simulated devices, 0 to 32 (default: 1)",
        apply: |settings, text| number(text, 0..=MAX_DEVICES).map(|n| settings.devices = n),
    },
    Setting {
        name: "CMA",
        help: "Copy large transfers straight between processes, by cross-memory attach, where the \
               system allows it (default: 1)",
        apply: |settings, text| switch(text).map(|on| settings.cma = on),
    },
    Setting {
        name: "AS_EFA",
        help: "Register under the provider name efa, in place of libfabric's own, for programs that \
               hard-code that name (default: 0)",
        apply: |settings, text| switch(text).map(|on| settings.as_efa = on),
    },
];

impl Settings {
    pub fn from_env() -> Result<Self> {
        match Self::read(environment) {
            (settings, None) => Ok(settings),
            (_, Some(error)) => Err(error),
        }
    }

    /// With defaults in place of bad values, for the moment of loading, when nothing may fail.
    pub fn from_env_lossy() -> Self {
        Self::read(environment).0
    }

    fn read(lookup: impl Fn(&str) -> Option<String>) -> (Self, Option<crate::error::Error>) {
        let mut settings = Self::default();
        let mut first_error = None;
        for setting in TABLE {
            let variable = format!("FI_SOFTEFA_{}", setting.name);
            let value = lookup(&variable).unwrap_or_default();
            if !value.trim().is_empty()
                && let Err(takes) = (setting.apply)(&mut settings, value.trim())
            {
                first_error.get_or_insert(err!(libc::EINVAL, "{variable}={value:?}: {takes}"));
            }
        }
        (settings, first_error)
    }
}

fn environment(variable: &str) -> Option<String> {
    std::env::var_os(variable).map(|value| value.to_string_lossy().into_owned())
}

fn number<T>(text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: std::str::FromStr + PartialOrd + std::fmt::Display,
{
    let parsed = text.parse().ok().filter(|n| range.contains(n));
    parsed.ok_or_else(|| format!("takes a whole number from {} to {}", range.start(), range.end()))
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err("takes 1 or 0 (or on/off, yes/no, true/false)".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        let (settings, error) = Settings::read(|v| (v == format!("FI_SOFTEFA_{name}")).then(|| value.into()));
        error.map_or(Ok(settings), |error| Err(error.to_string()))
    }

    #[test]
    fn values_work_as_people_type_them() {
        assert_eq!(with("DEVICES", " 32\r\n").unwrap().devices, 32);
        assert!(!with("CMA", "Off ").unwrap().cma);
        assert!(with("AS_EFA", "TRUE").unwrap().as_efa);
        assert_eq!(with("DEVICES", " ").unwrap(), Settings::default());
    }

    #[test]
    fn a_bad_value_names_the_variable_and_what_it_takes() {
        assert_eq!(
            with("DEVICES", "33").unwrap_err(),
            "FI_SOFTEFA_DEVICES=\"33\": takes a whole number from 0 to 32"
        );
        assert!(
            with("CMA", "\x1b[2J").unwrap_err().starts_with("FI_SOFTEFA_CMA=\"\\u{1b}[2J\": takes 1 or 0")
        );
    }
}
