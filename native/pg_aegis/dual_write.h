/* What the trigger shares with its conversions. */
#ifndef PG_AEGIS_DUAL_WRITE_H
#define PG_AEGIS_DUAL_WRITE_H

#pragma GCC visibility push(hidden)

typedef struct
{
	AttrNumber	number;
	const char *name;
	PlainType	type;
	const char *sequence;		/* notes the writes through this column */
} Column;

/* Lasts for one statement on one table. */
typedef struct
{
	Relation	relation;
	const char *record_name;
	Column		legacy;
	Column		sealed;
	AttrNumber	tenant;			/* the column that chooses a row's secret, if any */
	HeapTuple	tenant_row;		/* the row whose tenant counts at the moment */
	Column	   *source;
	Column	   *copy;
	bool		is_closed;		/* the copy is not whole, so the application may not write it */
	const char *closed_flag;	/* a sequence that exists while the new column is closed */
	Keyring    *keyring;
	UniqueTags *unique;
	const LegacyRecord *record; /* once it is known to cover the relation */
	bool		record_failed;
	bool		warned;
} DualWrite;

typedef struct
{
	Datum		value;
	bool		is_null;
	bool		is_marker;
	bool		changed;
	bool		is_named;		/* by the UPDATE's SET clause */
} Cell;

typedef enum
{
	IS_DEFAULT,
	IS_NOT_DEFAULT,
	MAY_BE_DEFAULT,				/* the default varies, or can't be converted */
} Likeness;

/* column_default.c */
extern Likeness likeness_to_default(DualWrite *state, Datum legacy);
extern Cell legacy_default(DualWrite *state);

/* row_record.c */
extern bool is_plain(const LegacyRecord *record);
extern const LegacyRecord *require_record(DualWrite *state);
extern const LegacyRecord *record_of_row(DualWrite *state);
extern bool changes_tenant(const DualWrite *state, HeapTuple before, HeapTuple row);

/* conversion.c */
extern void check_fits(const Column *column, bytea *value);
extern bytea *plaintext_of(DualWrite *state, const Column *column, Datum value);
extern HeapTuple copy_follows(DualWrite *state, HeapTuple row, const Cell *source);
extern HeapTuple source_follows(DualWrite *state, HeapTuple row, const Cell *copy);

/* write_rules.c */
extern HeapTuple keep_in_step(const TriggerData *data, DualWrite *state, HeapTuple before, HeapTuple row);

/* tenants.c */
extern HeapTuple follow_tenant(DualWrite *state, HeapTuple before, HeapTuple row, const Cell *legacy, const Cell *sealed);

#pragma GCC visibility pop

#endif
