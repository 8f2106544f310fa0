//! Certificates, on the listener and toward servers. tests/operate has OpenSSL and nginx as peers.

use std::fs;
use std::os::unix::fs::symlink;

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn a_stream_is_rescued_over_tls_in_either_version() {
    let (ca, b) = (CertificateAuthority::generate(), healthy_backend());
    let a = scripted_backend(cut_after(3));
    let own = ca.issue("127.0.0.1");
    let proxy = Proxy::in_front_of(&[&a, &b], &own.settings());
    assert!(proxy.url.starts_with("https://"));
    // Plain text on the TLS port gets an alert, and harms nobody.
    let mut plain = RawConnection::to(&proxy.url).send("GET / HTTP/1.1\r\n\r\n");
    assert!(!std::io::BufRead::fill_buf(&mut plain.0).is_ok_and(|got| got.starts_with(b"HTTP")));
    for http in Http::BOTH {
        let mut client = Connection::tls(&proxy.url, http, &ca, None).unwrap();
        assert_eq!(client.chat(streamed(json!({}))).stream().content(), STORY);
        assert_eq!(client.chat(whole(json!({}))).whole().content(), STORY);
    }
}

#[test]
fn a_client_needs_a_certificate_from_the_ca_that_the_file_holds_now() {
    let (ours, first, second) = (
        CertificateAuthority::generate(),
        CertificateAuthority::generate(),
        CertificateAuthority::generate(),
    );
    let (own, echo) = (ours.issue("127.0.0.1"), EchoBackend::speaking(Http::One));
    let proxy = echo.proxy(&format!("{}tls.client_ca = {:?}", own.settings(), first.path()));
    let gets_in = |identity: Option<&Identity>| {
        let [one, two] = Http::BOTH.map(|http| {
            let client = Connection::tls(&proxy.url, http, &ours, identity);
            client.and_then(|mut client| client.begin("/health", &[], "")).is_ok()
        });
        (one, two)
    };
    let (alice, bob) = (first.issue("alice"), second.issue("bob"));
    assert_eq!(gets_in(Some(&alice)), (true, true));
    assert_eq!([gets_in(Some(&bob)), gets_in(None)], [(false, false); 2]);

    fs::copy(second.path(), first.path()).unwrap();
    wait_until("the new CA is trusted", || gets_in(Some(&bob)) == (true, true));
    assert_eq!(gets_in(Some(&alice)), (false, false));
}

#[test]
fn certificates_follow_their_files_and_a_broken_pair_keeps_the_old_one() {
    let (ca, echo) = (CertificateAuthority::generate(), EchoBackend::speaking(Http::One));
    let [first, second, third] = [(); 3].map(|()| ca.issue("127.0.0.1"));
    // As the kubelet mounts a Secret: the files are behind a link that is swapped.
    let mount = tempfile::tempdir().unwrap();
    let (data, next) = (mount.path().join("..data"), mount.path().join("..next"));
    symlink(first.folder.path(), &data).unwrap();
    let settings =
        format!("tls.cert = {:?}\ntls.key = {:?}", data.join("cert.pem"), data.join("key.pem"));
    let proxy = echo.proxy(&settings);
    let connect = || Connection::tls(&proxy.url, Http::One, &ca, None).unwrap();
    let shows = |identity: &Identity| connect().shown.as_ref() == Some(&identity.certificate);
    let mut early = connect();

    symlink(second.folder.path(), &next).unwrap();
    fs::rename(next, data).unwrap();
    wait_until("the swap is seen", || shows(&second));

    let pem = fs::read_to_string(third.file("cert.pem")).unwrap();
    fs::write(second.file("cert.pem"), &pem[..pem.len() / 2]).unwrap();
    proxy.logged("cert.pem is cut short");
    assert!(shows(&second));
    wait_until("it shows in the metrics", || proxy.metric("certificates_valid", &[]) == 0);
    fs::write(second.file("cert.pem"), format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
    proxy.logged("is not the key of the first certificate");
    proxy.reload(&format!("guard.nudge = false\n{}", proxy.config()));
    assert_eq!(proxy.metric("config_valid", &[]), 1);
    assert!(shows(&second));

    fs::copy(third.file("key.pem"), second.file("key.pem")).unwrap();
    wait_until("the whole pair is used", || shows(&third));
    proxy.expect_metric("certificates_valid", &[], 1);
    assert_eq!(early.get("/health", &[]).status, 200);
}

#[test]
fn a_backend_is_reached_with_a_private_ca_and_a_client_certificate_in_the_version_it_offers() {
    let (theirs, ours, other) = (
        CertificateAuthority::generate(),
        CertificateAuthority::generate(),
        CertificateAuthority::generate(),
    );
    for (http, version) in [(Http::One, "HTTP/1.1"), (Http::Two, "HTTP/2.0")] {
        let echo = EchoBackend::tls(http, &theirs.issue("vllm.internal"), Some(&ours));
        let (own, renewed) = (other.issue("plumbline"), ours.issue("plumbline"));
        let entry = format!(
            "{}tls.ca = {:?}\ntls.server_name = 'vllm.internal'",
            own.settings(),
            theirs.path()
        );
        let proxy = Proxy::start(&echo.config("", &entry), &[]);
        proxy.logged("backend is down");
        for file in ["cert.pem", "key.pem"] {
            fs::copy(renewed.file(file), own.file(file)).unwrap();
        }
        proxy.wait_for_states(&["healthy"]);
        assert_eq!(proxy.send("GET", "/echo", &[], "").json()["version"], version);
    }
}

#[test]
fn check_reaches_a_backend_of_a_private_ca() {
    let ca = CertificateAuthority::generate();
    let echo = EchoBackend::tls(Http::One, &ca.issue("127.0.0.1"), None);
    let is_up = |flags: &[&std::ffi::OsStr]| {
        let output =
            plumbline().args(["check", "--backend", &echo.url]).args(flags).output().unwrap();
        !String::from_utf8_lossy(&output.stderr).contains("is not up")
    };
    assert!(is_up(&["--ca".as_ref(), ca.path().as_ref()]) && !is_up(&[]));
}

#[test]
fn a_backend_that_is_not_who_it_should_be_gets_no_request() {
    let (ca, other) = (CertificateAuthority::generate(), CertificateAuthority::generate());
    let trusting = |path| format!("tls.ca = {path:?}");
    let (issued, misnamed) = (ca.issue("127.0.0.1"), ca.issue("elsewhere"));
    let [own, stranger] = [(); 2].map(|()| Identity::self_signed("127.0.0.1", 4000));
    let (expired, own_misnamed) =
        (Identity::self_signed("127.0.0.1", 2001), Identity::self_signed("elsewhere", 4000));
    for (identity, entry, why) in [
        (&issued, trusting(other.path()), "UnknownIssuer"),
        (&issued, String::new(), "backend is down"),
        (&misnamed, trusting(ca.path()), "not valid for name"),
        (&stranger, trusting(own.file("cert.pem")), "invalid peer certificate"),
        (&expired, trusting(expired.file("cert.pem")), "expired"),
        (&own_misnamed, trusting(own_misnamed.file("cert.pem")), "not valid for name"),
    ] {
        let echo = EchoBackend::tls(Http::One, identity, None);
        let proxy = Proxy::start(&echo.config("", &entry), &[]);
        assert!(proxy.logged("backend is down").contains(why), "{why}: {}", proxy.log());
        assert_eq!(proxy.send("GET", "/echo", &[], "").status, 502);
    }
    let mut echo = EchoBackend::tls(Http::One, &own, None);
    echo.entry = trusting(own.file("cert.pem"));
    assert_eq!(echo.proxy("").send("GET", "/echo", &[], "").status, 200);
}

#[test]
fn the_reference_is_reached_with_its_own_certificates() {
    let (ca, model, a) = (CertificateAuthority::generate(), Model::chatml(), healthy_backend());
    let reference = EchoBackend::tls(Http::Two, &ca.issue("127.0.0.1"), Some(&ca));
    let own = ca.issue("plumbline");
    let settings = format!(
        "admission.enabled = false\nmodel.source = {:?}\n[shadow]\nurl = '{}'\n{}tls.ca = {:?}",
        model.path(),
        reference.url,
        own.settings(),
        ca.path()
    );
    Proxy::in_front_of(&[&a], &settings).logged("the reference is up");
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    let (ca, echo) = (CertificateAuthority::generate(), EchoBackend::speaking(Http::One));
    let (own, other) = (ca.issue("a"), ca.issue("b"));
    let pair = |cert, key| format!("tls.cert = {cert:?}\ntls.key = {key:?}");
    let proxy = echo.proxy("");
    for (settings, entry, why) in [
        (pair(own.file("absent.pem"), own.file("key.pem")), "".into(), "cannot read"),
        (pair(own.file("key.pem"), own.file("key.pem")), "".into(), "holds no PEM certificate"),
        (pair(own.file("cert.pem"), own.file("cert.pem")), "".into(), "holds no PEM private key"),
        (pair(own.file("cert.pem"), other.file("key.pem")), "".into(), "is not the key of"),
        ("".into(), own.settings(), "write https://"),
        ("".into(), format!("tls.cert = {:?}", own.file("cert.pem")), "both cert and key"),
        ("limits.body_timeout = '0s'".into(), "".into(), "limits.body_timeout must be above 0"),
    ] {
        proxy.reload(&echo.config(&settings, &entry));
        proxy.logged(why);
        assert_eq!(proxy.send("GET", "/echo", &[], "").status, 200);
    }
    let key = fs::read_to_string(own.file("key.pem")).unwrap();
    assert!(!proxy.log().contains(key.lines().nth(1).unwrap()));
}
