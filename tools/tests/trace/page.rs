//! The page, in a real browser.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::input::{NASTY, long, nasty};
use crate::job::pair;
use crate::{Trace, column, fixture, items, stdout};

/// Opens the trace's page in Chromium, and returns what `programs/probe.js` finds there.
fn probe(trace: &Trace) -> Value {
    stdout(trace.report(&["--html", "page.html"]));
    open(trace, &["--window-size=1280,1000"], "")
}

/// The same for a page that has been written, with the browser's `options` and the address's `hash`.
fn open(trace: &Trace, options: &[&str], hash: &str) -> Value {
    let page = fs::read_to_string(trace.beside("page.html")).unwrap();
    let watch =
        "<script>const errors = []; onerror = (e) => errors.push(e); alert = onerror</script>";
    let probe = format!("<script>{}</script></body>", include_str!("programs/probe.js"));
    let page = page.replacen("<body>", &format!("<body>{watch}"), 1).replacen("</body>", &probe, 1);
    fs::write(trace.beside("probed.html"), page).unwrap();

    let mut browser = Command::new(std::env::var("CHROMIUM").unwrap_or("chromium".into()));
    // Its sandbox does not work for root, and it has no business on the network.
    browser.args(["--headless", "--no-sandbox", "--disable-gpu"]).args(options);
    browser.args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]);
    browser.arg(format!("--user-data-dir={}", trace.beside("profile").display()));
    let address = format!("file://{}{hash}", trace.beside("probed.html").display());
    let dom = stdout(browser.arg("--dump-dom").arg(address).output().unwrap());
    let (_, rest) = dom.rsplit_once("<script id=\"found\" type=\"application/json\">").expect(&dom);
    let found: Value = serde_json::from_str(rest.split("</script>").next().unwrap()).unwrap();
    assert_eq!((&found["errors"], &found["fetching"]), (&json!([]), &json!(0)));
    found
}

#[test]
#[ignore = "needs Chromium: `make test` installs it and runs this"]
fn the_page_shows_the_findings_and_a_plot_that_zooms() {
    let trace = nasty();
    let (found, report) = (probe(&trace), trace.json());
    assert_eq!(found["kinds"], json!(column(&report["findings"], "kind")));
    assert_eq!(found["buffers"], json!(column(&report["findings"], "buffer")));
    assert!(
        items(&found["buffers"]).contains(&json!(NASTY))
            && items(&found["cells"]).contains(&json!(NASTY))
    );
    for (what, pixels) in found["pixels"].as_object().unwrap() {
        assert!(pixels.as_u64() > Some(20), "{what} is not drawn");
    }
    for (gesture, changed) in found["redrawn"].as_object().unwrap() {
        assert_eq!(changed, true, "{gesture}");
    }
    assert_eq!((&found["reset"], &found["thinned"]), (&json!(true), &json!(false)));
    assert!(found["tip"].as_str().unwrap().contains("of samples by thread"), "{}", found["tip"]);
}

#[test]
#[ignore = "needs Chromium: `make test` installs it and runs this"]
fn the_page_works_for_a_long_trace_and_for_an_empty_one() {
    let found = probe(&long(220_000));
    assert_eq!((&found["thinned"], &found["redrawn"]["wheel"]), (&json!(true), &json!(true)));
    assert!(found["pixels"]["device"].as_u64() > Some(1000));
    assert_eq!(probe(&Trace::with(fixture().lines().next().unwrap()))["kinds"], json!([]));
}

#[test]
#[ignore = "needs Chromium: `make test` installs it and runs this"]
fn every_finding_and_row_leads_to_the_plot_and_survives_a_reload() {
    let trace = nasty();
    let found = probe(&trace);
    assert!(items(&found["visits"]).len() > 20);
    for visit in items(&found["visits"]) {
        assert!(visit["marks"].as_u64() > Some(0) && visit["returned"] == true, "{visit}");
    }
    let last = items(&found["visits"]).last().unwrap();
    let reloaded = open(&trace, &["--window-size=1280,1000"], last["hash"].as_str().unwrap());
    assert_eq!(reloaded["range"], last["range"]);
    assert_ne!(found["range"], last["range"]);
}

#[test]
#[ignore = "needs Chromium: `make test` installs it and runs this"]
fn a_job_can_be_read_in_a_narrow_dark_window_by_keyboard_or_touch() {
    let trace = pair();
    stdout(trace.report(&["other.jsonl", "--html", "page.html"]));
    let found =
        open(&trace, &["--window-size=500,800", "--blink-settings=preferredColorScheme=0"], "");
    assert_eq!((&found["dark"], &found["plots"]), (&json!(true), &json!(2)));
    for (what, holds) in found["layout"].as_object().unwrap() {
        assert_eq!(holds, true, "{what}");
    }
    assert!(found["untouched"].as_u64() > Some(0), "a fault on an untouched chunk is invisible");
    assert!(found["stepped"].as_str().unwrap().contains(" stalled "), "{}", found["stepped"]);
    assert!(found["tapped"].as_str().unwrap().contains("of samples by"), "{}", found["tapped"]);
}
