//! Settings are read as people write them, and refused whole when wrong.

use hostpin_testkit::Isolated;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

fn parsed(text: &str) -> Config {
    let mut config = Config::default();
    config.apply(text).unwrap();
    config
}

#[test]
fn every_key_sets_its_field_and_reads_back() {
    let config = parsed(
        "pin:never,budget:1.5 GB,ranks:8,threads:3,huge_pages:off,numa:1,wipe_on_fork:True,\
         reserve:4097,max_cached:1GiB,vendor_alloc:1,staging:64KiB,max_batch:7,\
         trace:'A, \"b\":c',sysroot:'none',node_budget:1GiB,node_budget:12.5 %,ledger:off,share_on_fork:on",
    );
    let expected = Config {
        pin: Policy::Never,
        budget: Some(1_500_000_000),
        ranks: Some(8),
        threads: Some(3),
        huge_pages: false,
        numa: Numa::Node(1),
        wipe_on_fork: true,
        reserve: 4097,
        max_cached: Some(1 << 30),
        vendor_alloc: true,
        staging: 64 << 10,
        max_batch: 7,
        trace: Some("A, \"b\":c".into()),
        sysroot: Some("none".into()),
        budget_share: None,
        node_budget: None,
        node_budget_share: "12.50%".parse().ok(),
        ledger: false,
        share_on_fork: true,
    };
    assert_eq!(config, expected);
    assert_eq!(config.thread_count(), 3);
    assert_eq!(parsed(&config.to_string()), expected);
    assert_eq!(
        parsed(&format!("{config},{}", Config::default())),
        Config::default()
    );
    let json = serde_json::to_value(&config).unwrap();
    assert_eq!(
        (&json["pin"], &json["numa"]),
        (&"never".into(), &"1".into())
    );
}

#[test]
fn untidy_settings_read_like_clean_ones() {
    for text in [
        "\u{feff} PIN : Require ,,\r\n Budget: 2 gib,\r\n",
        "\"pin:require,budget:2GiB\"",
        "'pin':'require', \"budget\": \"2GiB\"",
        "pin:never,budget:2GiB,pin:require",
    ] {
        assert_eq!(parsed(text), parsed("pin:require,budget:2GiB"), "{text}");
    }
    assert_eq!(parsed(" "), Config::default());
}

#[test]
fn pytorch_keys_map_onto_ours() {
    for (theirs, ours) in [
        ("pinned_use_cuda_host_register:False", "vendor_alloc:true"),
        ("vendor_alloc:true,pinned_use_hip_host_register:True", ""),
        ("pinned_num_register_threads:8", "threads:8"),
        ("pinned_reserve_segment_size_mb:64", "reserve:64MiB"),
        ("pinned_max_cached_size_mb:3", "max_cached:3MiB"),
        (
            "pinned_max_round_threshold_mb:1,pinned_use_background_threads:True",
            "",
        ),
        ("pinned_free_catch_all:True", ""),
    ] {
        assert_eq!(parsed(theirs), parsed(ours), "{theirs}");
    }
    for key in keys::PYTORCH {
        let error = Config::default().apply(&format!("{key}:x")).unwrap_err();
        assert!(error.to_string().contains("\"x\" is not"), "{error}");
    }
}

#[test]
fn the_device_keys_in_a_pasted_pytorch_string_are_passed_over() {
    for theirs in [
        "backend:cudaMallocAsync,expandable_segments:True",
        "max_split_size_mb:128, garbage_collection_threshold:0.8",
        "roundup_power2_divisions:4",
        "roundup_power2_divisions: [256:1, 512:2, >:4] ,large_segment_size_mb:40",
    ] {
        let pasted = format!("{theirs},pinned_num_register_threads:8,{theirs}");
        assert_eq!(parsed(&pasted), parsed("threads:8"), "{theirs}");
    }
    assert_eq!(parsed("trace:[a,threads:8").threads, Some(8));
}

#[test]
fn a_bad_setting_names_its_cause_and_changes_nothing() {
    for (text, cause) in [
        (
            "budgte:1",
            "budgte: unknown setting; the keys are pin, budget,",
        ),
        ("backend:native,pinned_threads:1", "pinned_threads: unknown"),
        ("roundup_power2_divisions:[1:2,pin:never", "[ is not closed"),
        ("budget=1", "write key:value"),
        ("budget:-1", "budget: \"-1\" is not a size"),
        ("budget:101%", "not a share from 0% to 100%"),
        ("node_budget:nan%", "not a share from 0% to 100%"),
        ("pin:maybe", "require, prefer or never"),
        ("threads:0", "from 1 to 1024"),
        ("threads:1025", "from 1 to 1024"),
        ("ranks:0", "at least 1"),
        ("staging:65535", "at least 64.0 KiB"),
        ("numa:-1", "a node's number"),
        ("trace:", "empty"),
        ("trace:'open", "not closed"),
        ("pinned_max_cached_size_mb:17592186044416", "too large"),
        (&" ".repeat(1 << 20), "at most 32768 bytes"),
    ] {
        let mut config = Config::default();
        let error = config.apply(&format!("huge_pages:off,{text}")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(config, Config::default());
    }
}

#[test]
fn code_overrides_the_environment() {
    Isolated::new().env(VARIABLE, "threads:5,ranks:2").run(|| {
        let mut settings = config().unwrap();
        assert_eq!(settings, parsed("threads:5,ranks:2"));
        settings.threads = Some(0);
        assert!(configure(settings.clone()).is_err());
        assert_eq!(config().unwrap().threads, Some(5));
        settings.threads = Some(7);
        configure(settings).unwrap();
        assert_eq!(config().unwrap(), parsed("threads:7,ranks:2"));
    });
}

#[test]
fn a_malformed_variable_is_named_until_code_replaces_it() {
    Isolated::new().env(VARIABLE, "threads:many").run(|| {
        assert!(
            config()
                .unwrap_err()
                .to_string()
                .starts_with("HOSTPIN_CONF: threads:")
        );
        configure(Config::default()).unwrap();
        assert_eq!(config(), Ok(Config::default()));
    });
}

fn noise() -> impl Strategy<Value = String> {
    const PIECES: &[&str] = &[
        ",",
        ":",
        "\"",
        "'",
        " ",
        "\n",
        ".",
        "-",
        "0",
        "1",
        "64",
        "99999999999",
        "MiB",
        "%",
        "eb",
        "é",
        "\0",
        "none",
        "auto",
        "true",
    ];
    prop::collection::vec(select(PIECES), 0..5).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_is_refused_whole_or_reads_back(
        key in select(&["", "budget:", "threads:", "numa:", "trace:", "huge_pages:"][..]),
        value in noise(),
    ) {
        let mut config = Config::default();
        match config.apply(&format!("{key}{value}")) {
            Ok(()) => prop_assert_eq!(parsed(&config.to_string()), config),
            Err(error) => {
                prop_assert_eq!(error.kind(), ErrorKind::InvalidSetting);
                prop_assert_eq!(config, Config::default());
            }
        }
    }

    #[test]
    fn any_path_reads_back(path in noise()) {
        let config = Config { trace: Some(format!("{path}'{path}").into()), ..Config::default() };
        prop_assert_eq!(parsed(&config.to_string()), config);
    }

    #[test]
    fn a_size_is_exact_or_refused(number: u64, shift in 0..64_u32, unit in 0..4_usize) {
        let number: u64 = number >> shift;
        let text = format!("{number} {}", ["b", "KiB", "mib", "GIB"][unit]);
        prop_assert_eq!(crate::base::parse_size(&text).ok(), number.checked_mul(1 << (10 * unit)));
    }

    #[test]
    fn a_size_begins_with_a_number(text in noise()) {
        let numeric = text.trim().starts_with(|c: char| c.is_ascii_digit() || c == '.');
        prop_assert!(crate::base::parse_size(&text).is_err() || numeric);
    }
}
