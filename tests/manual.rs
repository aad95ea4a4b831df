//! The manual's links lead somewhere.

use std::fs;
use std::path::PathBuf;

/// As GitHub makes one of a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter)).collect()
}

#[test]
fn links_lead_to_files_and_headings() {
    let docs = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.chain(["README.md", "CONTRIBUTING.md", "examples/bugs/README.md"].map(PathBuf::from));
    let mut broken = Vec::new();
    for page in pages.filter(|page| page.extension().unwrap() == "md") {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.starts_with("https:")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target =
                fs::read_to_string(if file.is_empty() { page.clone() } else { page.with_file_name(file) });
            let has_heading =
                |text: &str| text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            if !target.is_ok_and(|text| heading.is_empty() || has_heading(&text)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
