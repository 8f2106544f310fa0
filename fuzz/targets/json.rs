#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    plumbline_jinja::fuzzing::json(bytes);
    plumbline_canonicalizer::fuzzing::request(bytes);
});
