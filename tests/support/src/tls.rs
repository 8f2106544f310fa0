//! Certificate authorities that exist for one test.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tempfile::TempDir;

pub struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

/// A certificate and its key, which its folder has as `cert.pem` and `key.pem`.
pub struct Identity {
    pub certificate: CertificateDer<'static>,
    key: Vec<u8>,
    pub folder: TempDir,
}

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "the proxy's own")]
    Arc::new(rustls::crypto::ring::default_provider())
}

impl CertificateAuthority {
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("CA {}", fastrand::u64(..)));
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, folder: tempfile::tempdir().unwrap() };
        fs::write(authority.path(), authority.issuer.pem()).unwrap();
        authority
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    pub fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        Arc::new(roots)
    }

    pub fn issue(&self, name: &str) -> Identity {
        let (params, key) = (CertificateParams::new([name.into()]), KeyPair::generate().unwrap());
        Identity::new(&params.unwrap().signed_by(&key, &self.issuer).unwrap(), &key)
    }
}

impl Identity {
    fn new(certificate: &rcgen::Certificate, key: &KeyPair) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("cert.pem"), certificate.pem()).unwrap();
        fs::write(folder.path().join("key.pem"), key.serialize_pem()).unwrap();
        Self { certificate: certificate.der().clone(), key: key.serialize_der(), folder }
    }

    /// Marked as a CA, as `openssl req -x509` does.
    pub fn self_signed(name: &str, last_year: i32) -> Self {
        let mut params = CertificateParams::new([name.into()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        Self::new(&params.self_signed(&key).unwrap(), &key)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The lines that give it to the `tls` table.
    pub fn settings(&self) -> String {
        format!("tls.cert = {:?}\ntls.key = {:?}\n", self.file("cert.pem"), self.file("key.pem"))
    }

    pub fn pair(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        (vec![self.certificate.clone()], PrivateKeyDer::Pkcs8(self.key.clone().into()))
    }
}
