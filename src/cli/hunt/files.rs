//! The files that a hunt leaves: for each finding its replay file, log and trace, and the results as JUnit XML.

use std::fs;
use std::hash::BuildHasher;
use std::path::Path;
use std::time::Duration;

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::args::Args;
use super::faults::list;
use super::finding::Finding;
use super::outcome::Kind;
use super::report::{Summary, source_lines};
use crate::cli::output::escape;
use crate::efa::Replay;
use crate::error::{Context, Result};
use crate::settings::{Check, Settings};

fn replay(finding: &Finding, settings: &Settings) -> Replay {
    let (trial, switch) = (&finding.trial, |is_on| Some(if is_on { "on" } else { "off" }.into()));
    let count = |count: u8, default: u8| (count != default).then(|| count.to_string());
    let instance = settings.instance.as_ref();
    // A report has to fail the run, for the file to serve as a test.
    let aborts = finding.kind == Kind::Misuse || settings.check == Check::Abort;
    let lines = [
        ("instance", instance.map(|instance| instance.source.clone())),
        ("devices", count(settings.devices, 1).filter(|_| instance.is_none())),
        ("gpus", count(settings.gpus, instance.map_or(0, |instance| instance.gpus().len() as u8))),
        ("hosts", settings.hosts.map(|hosts| hosts.to_string())),
        ("verbs", switch(true).filter(|_| settings.verbs)),
        ("as-efa", switch(settings.as_efa).filter(|_| settings.as_efa || instance.is_some())),
        ("strict", switch(settings.strict)),
        ("check", if aborts { Some("abort".into()) } else { switch(settings.check != Check::Off) }),
        ("faults", Some(list(&trial.faults))),
        ("seed", (!trial.faults.is_empty()).then(|| trial.seed.to_string())),
    ];
    let settings = lines.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
    Replay { settings: settings.collect(), choices: trial.choices.clone() }
}

/// The files are named after their contents, so one hunt does not overwrite another's. `trace` is moved beside them.
pub fn save(finding: &mut Finding, args: &Args, settings: &Settings, trace: Option<&Path>) -> Result<()> {
    let replay = replay(finding, settings).to_string();
    let name = rustc_hash::FxBuildHasher.hash_one((&replay, finding.cause())) as u32;
    let path =
        |ending: &str| args.out.clone().unwrap_or_default().join(format!("softefa-{name:08x}.{ending}"));
    let write = |ending: &str, text: String| {
        fs::write(path(ending), text).context(format_args!("cannot write {:?}", path(ending)))
    };
    if args.out.is_some() {
        write("log", finding.outcome.output.iter().map(|line| escape(line) + "\n").collect())?;
        trace
            .filter(|trace| trace.exists())
            .map(|trace| fs::rename(trace, path("trace.json")))
            .transpose()
            .context("cannot keep the trace")?;
    }
    if finding.is_flaky || finding.kind == Kind::Slow || finding.is_broken_anyway() {
        return Ok(());
    }
    let blamed =
        finding.outcome.misuse.iter().chain(finding.operations.iter().map(|operation| &operation.entry));
    let comments = blamed.map(|entry| {
        let lines = Vec::from_iter(source_lines(&entry.stack).take(3)).join(" from ");
        if lines.is_empty() {
            lines
        } else {
            format!("# In rank {} at {}\n", escape(&entry.rank), escape(&lines))
        }
    });
    // One that exists may have the user's own comments.
    if !path("replay").exists() {
        write("replay", replay + &String::from_iter(comments))?;
    }
    finding.file = Some(path("replay"));
    Ok(())
}

/// A test case for each finding, and one for the seeds that passed.
pub fn write_junit(out: &Path, args: &Args, summary: &Summary, took: Duration) -> Result<()> {
    let program = Vec::from_iter(args.program.iter().map(|word| escape(&word.to_string_lossy()))).join(" ");
    let (failures, has_passes) = (summary.findings.len(), summary.passed > 0 || summary.findings.is_empty());
    let [tests, failures] = [failures + usize::from(has_passes), failures].map(|count| count.to_string());
    let cases = |xml: &mut Writer<Vec<u8>>| {
        if has_passes {
            xml.create_element("testcase")
                .with_attributes([("classname", &*program), ("name", "the seeds that passed")])
                .write_empty()?;
        }
        for finding in &summary.findings {
            let (kind, headline) = (finding.kind.word(), finding.headline(args).replace('\n', " "));
            let name = format!("{kind} at seed {}", finding.trial.seed);
            let text = finding.to_text(args).replace(['\u{fffe}', '\u{ffff}'], "?");
            xml.create_element("testcase")
                .with_attributes([("classname", &*program), ("name", &name)])
                .write_inner_content(|xml| {
                    let failure = xml
                        .create_element("failure")
                        .with_attributes([("type", kind), ("message", &headline)]);
                    failure.write_text_content(BytesText::new(&text)).map(drop)
                })?;
        }
        Ok(())
    };
    let (path, time) = (out.join("junit.xml"), format!("{:.3}", took.as_secs_f64()));
    let write = || {
        let mut xml = Writer::new_with_indent(Vec::new(), ' ', 2);
        xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
        let counts = [
            ("name", "softefa hunt"),
            ("tests", &tests),
            ("failures", &failures),
            ("errors", "0"),
            ("time", &time),
        ];
        xml.create_element("testsuites").write_inner_content(|xml| {
            xml.create_element("testsuite").with_attributes(counts).write_inner_content(cases).map(drop)
        })?;
        fs::write(&path, xml.into_inner())
    };
    write().context(format_args!("cannot write {path:?}"))
}
