//! The man pages and shell completions that `make install` asks for, from the parser and the settings.

use clap::{Arg, Command};
use clap_complete::Shell;

use super::output;
use crate::error::Result;
use crate::settings;

/// `what` is a man page's file name, or a shell.
pub fn run(mut command: Command, what: &str) -> Result<()> {
    let text = match what {
        "softefa.1" => {
            command = command.disable_help_subcommand(true);
            command.build();
            let subcommands = String::from_iter(command.get_subcommands().map(subcommand));
            include_str!("../../packaging/softefa.1.in")
                .replace("@OPTIONS@\n", &String::from_iter(command.get_arguments().map(argument)))
                .replace("@COMMANDS@\n", &subcommands)
        }
        "fi_softefa.7" => {
            let settings = settings::TABLE.iter().map(|s| item(&format!("FI_SOFTEFA_{}", s.name), s.help));
            include_str!("../../packaging/fi_softefa.7.in")
                .replace("@SETTINGS@\n", &String::from_iter(settings))
        }
        shell => {
            let shell: Shell = shell.parse().map_err(|_| err!(libc::EINVAL, "cannot generate {what:?}"))?;
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "softefa", &mut script);
            String::from_utf8_lossy(&script).into()
        }
    };
    output::print(text.replace("@VERSION@", env!("CARGO_PKG_VERSION")).trim_end())
}

/// Text as roff, in which a line that starts with a dot would be a request.
fn roff(text: impl ToString) -> String {
    let text = text.to_string().replace('\\', r"\e").replace('-', r"\-").replace('`', r"\(ga");
    text.lines().map(|line| format!("\\&{line}\n")).collect()
}

fn item(name: &str, text: &str) -> String {
    format!(".TP\n.B {}{}", roff(name), roff(text))
}

fn argument(arg: &Arg) -> String {
    let mut text = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let values =
            Vec::from_iter(arg.get_possible_values().iter().map(|value| value.get_name().to_owned()));
        if !values.is_empty() && !arg.is_hide_possible_values_set() {
            text += &format!(" [one of: {}]", values.join(", "));
        }
        if let [default] = arg.get_default_values() {
            text += &format!(" [default: {}]", default.display());
        }
    }
    let short = arg.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    item(&format!("{short}{arg}"), &text)
}

fn subcommand(command: &Command) -> String {
    let usage = command.clone().render_usage().to_string();
    let mut text = format!(".SS {}", roff(usage.trim_start_matches("Usage: ")));
    text.extend(command.get_long_about().or(command.get_about()).map(roff));
    let own = |arg: &&Arg| !arg.is_hide_set() && !arg.is_global_set() && arg.get_id() != "help";
    text.extend(command.get_arguments().filter(own).map(argument));
    text.extend(command.get_after_help().map(|notes| format!(".PP\n.nf\n{}.fi\n", roff(notes))));
    text.extend(command.get_subcommands().map(subcommand));
    text
}
