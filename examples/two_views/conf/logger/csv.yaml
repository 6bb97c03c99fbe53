_target_: parts.CsvLogger
