/* What the extension's files share, from the bottom up. */
#ifndef PG_AEGIS_H
#define PG_AEGIS_H

#include "commands/trigger.h"
#include "fmgr.h"
#include "nodes/pg_list.h"
#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#endif

#include "envelope.h"
#include "wipe.h"

#if PG_VERSION_NUM < 150000
#error "pg_aegis needs PostgreSQL 15 or later"
#endif

#define PG_AEGIS_VERSION "1.2"

/* The longest plaintext that is sealed. aegis-migrate's workers have the same limit. */
#define MAX_PLAINTEXT_MB 128
#define MAX_PLAINTEXT_LEN ((size_t) MAX_PLAINTEXT_MB * 1024 * 1024)
#define MAX_SEALED_LEN (MAX_PLAINTEXT_LEN + am_format_by_id(AM_WITH_LOOKUP | AM_FORMAT_256)->overhead)

/* The marker stands for a legacy value that is not converted. No sealed value is as short. */
#define MARKER_FORMAT 0xff
#define MARKER_LEN 21
#define MARKER_RANDOM_LEN 8

#define ROOT_KEY_LEN 32
#define FINGERPRINT_LEN 16
#define FORMAT_FIXED_RECORD 128
#define FORMAT_NAMED_RECORD 129
#define FORMAT_GUARD_RECORD 130
#define IS_RECORD(row) ((row)->format >= FORMAT_FIXED_RECORD && (row)->format <= FORMAT_GUARD_RECORD)
#define IS_LEGACY_RECORD(row) ((row)->format == FORMAT_FIXED_RECORD || (row)->format == FORMAT_NAMED_RECORD)

/* Everything that does not open raises pgcrypto's SQLSTATE, which applications already catch. */
#define ERRCODE_DOES_NOT_OPEN ERRCODE_EXTERNAL_ROUTINE_INVOCATION_EXCEPTION

#define NO_BYTES ((am_bytes) {(const uint8_t *) "", 0})

/* PostgreSQL 15 would otherwise export these names to every other library. */
#pragma GCC visibility push(hidden)

/* bytes.c */
extern bytea *bytea_alloc(size_t len);
extern bytea *bytea_from(am_bytes bytes);
extern bytea *bytea_insert(bytea *value, size_t offset, am_bytes inserted);
extern void *secret_alloc(size_t len);

static inline am_bytes
bytes_of(const struct varlena *value)
{
	return (am_bytes) {(const uint8_t *) VARDATA_ANY(value), VARSIZE_ANY_EXHDR(value)};
}

static inline am_bytes
bytes_of_string(const char *string)
{
	return (am_bytes) {(const uint8_t *) string, strlen(string)};
}

static inline bool
bytes_equal(am_bytes a, am_bytes b)
{
	return a.len == b.len && memcmp(a.data, b.data, a.len) == 0;
}

static inline bool
bytes_start_with(am_bytes bytes, am_bytes start)
{
	return bytes.len >= start.len && memcmp(bytes.data, start.data, start.len) == 0;
}

/* encoding.c: each may return its argument; errors never show the value */
extern bool is_server_text(am_bytes bytes);
extern bytea *text_to_utf8(text *value);
extern text *text_from_utf8(bytea *value);

/* catching.c */
extern ErrorData *try_function(PGFunction function, int nargs, const Datum *args, bytea **result);
extern ErrorData *try_in_subtransaction(void (*step) (void *), void *arg);

/* key_file.c and key_command.c: each fills the buffer, or returns the problem */
extern char *key_file_read(const char *path, char *buffer, size_t size, size_t *len);
extern char *key_command_run(const char *command, int timeout_ms, char *buffer, size_t size, size_t *len);

/* root_keys.c */
extern void root_keys_define_settings(void);
extern const uint8 *root_key_find(const char *fingerprint);
extern void root_key_report_missing(const char *fingerprint, const char *key_name);
extern void root_keys_refresh(void);
extern const char *root_keys_source(void);
extern const char *root_keys_problem(void);
extern List *root_keys_fingerprints(void);

/* inheritance.c */
extern bool is_or_inherits(Oid relation, Oid table);
extern Oid	column_root(Oid relation, const char *column);

/* key_table.c */
typedef enum
{
	KEY_USABLE,
	KEY_RETIRED,
	KEY_NO_ROOT,
	KEY_DAMAGED,
} KeyState;

typedef struct
{
	const char *name;
	uint32		id;
	int32		version;
	int16		format;
	List	   *roles;
	char	   *fingerprint;
	KeyState	state;
	bool		granted;		/* to the current user */
	am_bytes	payload;		/* if usable: the data key, or the legacy record */
	am_bytes	lookup_key;		/* empty if it has none */
} KeyRow;

extern List *key_table_read(am_bytes name);
extern bool key_row_read_roles(KeyRow *row, Datum array);
extern am_bytes key_row_associated_data(const KeyRow *row);
extern void key_row_require_usable(const KeyRow *row);
extern void key_row_require_grant(const KeyRow *row);

/* keyring.c */
typedef struct Keyring Keyring;
typedef struct LegacyRecord LegacyRecord;

extern Keyring *keyring_create(MemoryContext parent);
extern Keyring *keyring_of_call(FunctionCallInfo fcinfo);
extern const KeyRow *keyring_newest(Keyring *keyring, am_bytes name);
extern List *keyring_lookup_keys(Keyring *keyring, am_bytes name);
extern const KeyRow *keyring_version(Keyring *keyring, am_bytes name, uint32 id);
extern const LegacyRecord *keyring_record(Keyring *keyring, am_bytes name);
extern const LegacyRecord *keyring_guard_record(Keyring *keyring, am_bytes name);

/* sealing.c: a NULL nonce asks for a random one */
extern size_t value_length(Datum value);
extern void check_length(size_t len, size_t limit);
extern bytea *seal_value(const am_format *format, uint32 key_id, const uint8 *key, const uint8 *nonce,
						 am_bytes plain, am_bytes aad);
extern bytea *seal_with_row(const KeyRow *key, am_bytes plain, am_bytes aad);
extern bytea *new_marker(void);
extern bytea *blank_marker(void);
extern bool is_blank_marker(am_bytes value);
extern bool is_kept(am_bytes value);
extern void parse_value(am_envelope *envelope, am_bytes sealed);
extern bytea *open_value(const am_envelope *envelope, am_bytes key, am_bytes aad);
extern bytea *open_by_name(Keyring *keyring, am_bytes key_name, am_bytes sealed, am_bytes aad);
extern bytea *open_for_column(Keyring *keyring, am_bytes key_name, am_bytes sealed);
extern bytea *open_for_trigger(Keyring *keyring, am_bytes key_name, am_bytes sealed, const KeyRow **key);
extern bool has_right_tag(const KeyRow *key, am_bytes sealed, bytea *plain);
extern void report_not_authentic(void);

/* legacy_record.c */
typedef enum
{
	STORAGE_BYTEA,
	STORAGE_TEXT,
	STORAGE_HEX,
	STORAGE_BASE64,
	STORAGE_ARMOR,
} LegacyStorage;

typedef enum
{
	UNENCRYPTED_REJECT,
	UNENCRYPTED_BLANK,
	UNENCRYPTED_ANY,
} LegacyUnencrypted;

typedef enum
{
	PLAINTEXT_BYTES,
	PLAINTEXT_UTF8,
	PLAINTEXT_8BIT,
} LegacyPlaintext;

typedef enum
{
	FAMILY_PGP_SYM,
	FAMILY_PGP_PUB,
	FAMILY_RAW,
	FAMILY_RAW_IV,
	FAMILY_PLAIN,
} LegacyFamily;

typedef struct
{
	const char *name;
	LegacyFamily family;
	bool		is_text;
	const char *encrypt_symbol; /* in pgcrypto's library */
	const char *decrypt_symbol;
} LegacyForm;

struct LegacyRecord
{
	const char *name;
	am_bytes	key_name;
	char	   *schema;
	char	   *table;
	Oid			table_oid;
	const LegacyForm *form;
	LegacyStorage storage;		/* its innermost layer */
	List	   *layers;			/* all of them, from the inside */
	LegacyUnencrypted unencrypted;
	LegacyPlaintext plaintext;	/* what each value of a raw form must decrypt to */
	bool		needs_grant;	/* the trigger decrypts only for a role that has the key */
	bool		try_native;
	text	   *options;
	bytea	   *iv;
	bytea	   *public_key;
	text	   *password;
	List	   *secrets;		/* of bytea */
	am_bytes	prefix;
	size_t		iv_prefix_len;	/* if each message starts with its own IV */
	am_bytes	armor_headers;	/* whole lines */
	bool		one_line;		/* base64 is written without line breaks */
	am_bytes	tenant_key;		/* if the secrets are in aegis.tenant_secrets */
	char	   *rules;			/* only in a guard's record, which has only this, its key and its table */
};

extern LegacyRecord *legacy_record_parse(const KeyRow *row);
extern List *legacy_record_parse_secrets(const LegacyRecord *record, am_bytes fields);
extern bool legacy_record_covers(const LegacyRecord *record, Relation relation);

/* tenant_secrets.c: the record with that tenant's secrets, or with none if it has none */
extern const LegacyRecord *legacy_record_of_tenant(const LegacyRecord *record, text *tenant);

/* pgcrypto.c: NULL on failure, with a cause that shows nothing of the value */
extern PGFunction pgcrypto_function(const char *symbol);
extern bytea *pgcrypto_decrypt(const LegacyRecord *record, bytea *message, bytea *secret, const char **cause);
extern bytea *pgcrypto_encrypt(const LegacyRecord *record, bytea *plain, const char **cause);

/* storage.c: decoding gives NULL for what the storage could not hold */
extern size_t storage_limit(LegacyStorage storage);
extern bytea *storage_decode(const LegacyRecord *record, bytea *stored, bool *has_pgp_start);
extern bytea *storage_encode(const LegacyRecord *record, bytea *message);

/* legacy.c: a plaintext here is the bytes that we seal, so text is in UTF-8 */
extern bytea *legacy_open(const LegacyRecord *record, bytea *stored);
extern bytea *legacy_write(const LegacyRecord *record, bytea *plain);

/* plain.c: errors never show the value */
typedef struct
{
	Oid			type;
	Oid			base_type;
	int32		typmod;
	void	   *domain_cache;
	MemoryContext context;		/* for that cache */
} PlainType;

extern PlainType plain_type_of(Form_pg_attribute column, MemoryContext context);
extern bytea *plain_bytes(const PlainType *type, Datum value);
extern Datum plain_value(PlainType *type, bytea *bytes);
extern ErrorData *plain_take_error(MemoryContext context);

/* rules.c */
typedef struct Rules Rules;

extern Rules *rules_load(const char *name, MemoryContext context);
extern bytea *rules_default(Rules *rules);
extern bytea *rules_apply(Rules *rules, bytea *plain, Relation relation, AttrNumber number);
extern bool rules_run_users_code(const Rules *rules);

/* users_code.c */
extern bool expression_runs_users_code(Node *node, void *unused);
extern bool type_runs_users_code(Oid type);

/* trigger_rows.c */
extern void trigger_report_misuse(void);
extern const TriggerData *trigger_rows(FunctionCallInfo fcinfo, HeapTuple *before, HeapTuple *row);
extern List *trigger_columns(const TriggerData *data);
extern bool is_worker(Relation relation);
extern bool row_changes(Relation relation, AttrNumber number, HeapTuple before, HeapTuple row);
extern HeapTuple row_with(Relation relation, HeapTuple row, int number, Datum value, bool is_null);

/* unique_tags.c */
typedef struct UniqueTags UniqueTags;

extern UniqueTags *unique_tags_of(Relation relation, AttrNumber number, MemoryContext context);
extern bool unique_tags_are_at_stake(const UniqueTags *unique, HeapTuple before, HeapTuple row);
extern HeapTuple unique_tags_settle(const UniqueTags *unique, Keyring *keyring, am_bytes key_name,
									const TriggerData *data, HeapTuple row);

/* activity.c */
extern Oid	state_relation(const char *name);
extern Oid	activity_due(const char *sequence_name);
extern void activity_note(Oid sequence);

#pragma GCC visibility pop

#endif
