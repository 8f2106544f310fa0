//! Files built from the formats' specifications. tests/real/test_audio.py has ffmpeg's.

use super::*;

/// A name, a header, and frames that together last 48 s.
type File = (&'static str, Vec<u8>, Vec<Vec<u8>>);

fn files() -> Vec<File> {
    let padded = |header: &[u8], length: usize| {
        let mut frame = header.to_vec();
        frame.resize(length, 0xFF);
        frame
    };
    let wav = b"RIFF\xff\xff\xff\xffWAVELIST\x01\0\0\0x\0\
        fmt \x10\0\0\0\x01\0\x01\0\x40\x1f\0\0\x80\x3e\0\0\x02\0\x10\0data\0\0\0\0";
    let page = |flags: u8, samples: i64, body: &[u8]| {
        let (counts, sizes) = ([0; 12], [1, body.len() as u8]);
        [b"OggS\0", &[flags][..], &samples.to_le_bytes(), &counts, &sizes, body].concat()
    };
    let opus = |second: i64| {
        let head = if second % 8 == 0 { page(2, 0, b"OpusHead") } else { page(0, -1, b"x") };
        [head, page(0, (second % 8 + 1) * 48_000, &[0; 200])].concat()
    };
    let flac = |number: u32| {
        let number = char::from_u32(number).unwrap().to_string();
        let mut header = [&[0xFF, 0xF8, 0x80, 0x08], number.as_bytes()].concat();
        header.push(flac::crc8(&header));
        // A frame's data may look like a header.
        padded(&header.repeat(2), 60)
    };
    let stream_info = [&b"fLaC\x80\0\0\x22"[..], &[0; 10], &[0x01, 0xF4], &[0; 22]].concat();
    let tag = padded(b"ID3\x04\0\0\0\0\x01\x01", 139);
    vec![
        ("wav", wav.to_vec(), vec![vec![0xFF; 512]; 1500]),
        ("mp3", tag, vec![padded(&[0xFF, 0xF3, 0x44, 0xC0], 96); 2000]),
        ("aac", Vec::new(), vec![padded(&[0xFF, 0xF1, 0x58, 0x40, 0x0C, 0x9F, 0xFC], 100); 1125]),
        ("opus", Vec::new(), (0..48).map(opus).collect()),
        ("flac", stream_info, (0..1500).map(flac).collect()),
    ]
}

#[test]
fn duration_is_the_same_however_the_bytes_arrive() {
    for (name, header, frames) in files() {
        let file = [header, frames.concat()].concat();
        for size in [1, 3, 17, 1000, file.len()] {
            let mut meter = Meter::new(f64::INFINITY, None);
            assert!(file.chunks(size).all(|piece| meter.read(piece).is_none()));
            assert!((meter.seconds() - 48.0).abs() < 1e-6, "{name}: {}", meter.seconds());
            assert!(!meter.is_lost(), "{name}");
        }
    }
}

#[test]
fn the_cut_falls_between_two_frames() {
    for (name, header, frames) in files().into_iter().filter(|file| file.0 != "opus") {
        let file = [&header[..], &frames.concat()].concat();
        let third = header.len() + frames[..frames.len() / 3].concat().len();
        assert_eq!(Meter::new(16.001, None).read(&file), Some(third), "{name}");
    }
}

#[test]
fn damaged_files_are_read_without_a_panic_or_a_growing_buffer() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (_, header, frames) in files() {
        for _ in 0..500 {
            let mut file = [&header[..], &frames[..4].concat()].concat();
            for _ in 0..4 {
                file[rng.usize(..200)] = if rng.bool() { rng.u8(..) } else { 0xFF * rng.u8(..2) };
            }
            let mut meter = Meter::new(rng.f64(), None);
            for piece in file.chunks(rng.usize(1..100)) {
                assert!(meter.read(piece).is_none_or(|cut| cut <= piece.len()));
                assert!(meter.partial.len() < 300);
            }
            meter.repair_header(&mut file[..rng.usize(..200)]);
        }
    }
}
