//! Who may give orders.

use plumbline_test_support::*;

const ORDERS: [&str; 5] = [
    "/backends/old/drain",
    "/backends/old/eject",
    "/backends/old/readmit",
    "/rollout/promote",
    "/rollout/rollback",
];

/// Every order gets this status and changes nothing.
#[track_caller]
fn assert_refused(proxy: &Proxy, method: &str, headers: &[(&str, &str)], status: u16) {
    for path in ORDERS {
        let reply = send(method, &format!("{}{path}", proxy.admin), headers, "").finish();
        assert_eq!(reply.status, status, "{path} {headers:?}");
        assert!(proxy.states() == ["healthy"; 2] && proxy.rollout()["state"] == "running");
    }
}

#[test]
fn nothing_that_a_web_page_can_send_is_an_order() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::probed(&rollout_config(&old, &new, ""));
    assert_refused(&proxy, "GET", &[], 405);
    assert_refused(&proxy, "OPTIONS", &[("access-control-request-method", "POST")], 405);
    for header in [
        ("origin", "http://page.example"),
        ("origin", "null"),
        ("sec-fetch-site", "same-origin"),
        ("content-type", "application/x-www-form-urlencoded"),
        ("content-type", "text/plain; application/json"),
        ("host", "page.example:9090"),
        ("host", "127.0.0.1.page.example"),
    ] {
        assert_refused(&proxy, "POST", &[header], 403);
    }
    let url = format!("{}/rollout/rollback", proxy.admin);
    let reply = send("POST", &url, &[("host", "localhost:9090")], "").finish();
    assert_eq!(reply.json()["rollout"]["state"], "rolled_back");
}

#[test]
fn a_token_that_is_set_is_needed_for_orders_and_for_nothing_else() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::probed(&rollout_config(&old, &new, "admin_token = 'sesame'"));
    assert_refused(&proxy, "POST", &[], 401);
    assert_refused(&proxy, "POST", &[("authorization", "Bearer sesam")], 401);
    assert!(proxy.command(&["drain", "new"]).unwrap_err().contains("PLUMBLINE_ADMIN_TOKEN"));

    let mut command = plumbline();
    command.env("PLUMBLINE_ADMIN_TOKEN", "sesame\n").args([
        "drain",
        "new",
        "--admin",
        &proxy.admin,
    ]);
    assert!(command.output().unwrap().status.success());
    assert_eq!(proxy.states(), ["healthy", "draining"]);
    for path in ["/metrics", "/healthz", "/readyz", "/status"] {
        let reply = proxy.admin(path);
        assert!(reply.status == 200 && !reply.text().contains("sesam"), "{path}");
    }
    assert!(!proxy.log().contains("sesam"));
}
