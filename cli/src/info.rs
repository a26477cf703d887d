//! `weft info`: the providers and the effective settings.

use std::io::{self, Write};

use anyhow::{Result, anyhow};
use weft::{Config, ProviderReport, Report, SettingReport, provider::Info};

use crate::units;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Say what each setting does
    #[arg(long, short, conflicts_with = "json")]
    verbose: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let report = Config::from_env()?.report()?;
    let mut text = Vec::new();
    if args.json {
        writeln!(text, "{}", serde_json::to_string(&report)?)?;
    } else {
        print(&mut text, &report, args.verbose)?;
    }
    io::stdout().write_all(&text)?;
    report.problem.map_or(Ok(()), |problem| Err(anyhow!(problem)))
}

fn print(out: &mut impl Write, report: &Report, verbose: bool) -> io::Result<()> {
    for provider in &report.providers {
        writeln!(out, "{}: {}", provider.name, status(provider, &report.selected))?;
        if let Some(info) = &provider.info {
            print_info(out, info)?;
        }
        print_settings(out, &provider.settings, verbose)?;
        writeln!(out)?;
    }
    writeln!(out, "settings")?;
    print_settings(out, &report.settings, verbose)
}

fn status(provider: &ProviderReport, selected: &[String]) -> String {
    match (&provider.reason, selected.iter().position(|name| *name == provider.name)) {
        (Some(reason), _) => format!("unusable: {reason}"),
        (None, Some(index)) => format!("in use (choice {} of {})", index + 1, selected.len()),
        (None, None) => "usable, if FABRIC_PROVIDER names it".into(),
    }
}

fn print_info(out: &mut impl Write, info: &Info) -> io::Result<()> {
    let Info { reach, capabilities, limits, costs, detail } = info;
    if !detail.is_empty() {
        writeln!(out, "  detail        {detail}")?;
    }
    writeln!(out, "  reach         {}", format!("{reach:?}").to_lowercase())?;
    let names: Vec<_> = capabilities.iter_names().map(|(name, _)| name.to_lowercase()).collect();
    writeln!(out, "  capabilities  {}", names.join(", "))?;
    let size = |bytes: usize| if bytes >> 48 == 0 { units::size(bytes) } else { "any".into() };
    let [packet, inline, gather, transfer, registered] =
        [limits.packet, limits.inline, limits.gather, limits.transfer, limits.registered].map(size);
    writeln!(
        out,
        "  limits        packet {packet}, inline {inline}, gather {gather}, transfer {transfer}, \
         registered {registered}, lanes {}",
        limits.lanes
    )?;
    writeln!(out, "  cost hints    latency {} ns, poll {} ns", costs.latency_ns, costs.poll_ns)
}

fn print_settings(out: &mut impl Write, all: &[SettingReport], verbose: bool) -> io::Result<()> {
    for SettingReport { variable, value, source, help, .. } in all {
        let value: String = value.chars().map(printable).collect();
        writeln!(out, "  {variable:<38} {value:<14} [{source}]")?;
        if verbose {
            writeln!(out, "      {help}")?;
        }
    }
    Ok(())
}

fn printable(character: char) -> String {
    if character.is_control() { character.escape_debug().to_string() } else { character.into() }
}
