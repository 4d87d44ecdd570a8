//! The page, in a real browser.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::input::{NASTY, long, nasty};
use crate::{Trace, column, fixture, items, stdout};

/// Opens the trace's page in Chromium, and returns what `programs/probe.js` finds there.
fn probe(trace: &Trace) -> Value {
    stdout(trace.report(&["--html", "page.html"]));
    let page = fs::read_to_string(trace.beside("page.html")).unwrap();
    let watch =
        "<script>const errors = []; onerror = (e) => errors.push(e); alert = onerror</script>";
    let probe = format!("<script>{}</script></body>", include_str!("programs/probe.js"));
    let page = page.replacen("<body>", &format!("<body>{watch}"), 1).replacen("</body>", &probe, 1);
    fs::write(trace.beside("probed.html"), page).unwrap();

    let mut browser = Command::new(std::env::var("CHROMIUM").unwrap_or("chromium".into()));
    // Its sandbox does not work for root, and it has no business on the network.
    browser.args(["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1280,1000"]);
    browser.args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]);
    browser.arg(format!("--user-data-dir={}", trace.beside("profile").display()));
    let dom = stdout(browser.arg("--dump-dom").arg(trace.beside("probed.html")).output().unwrap());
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
